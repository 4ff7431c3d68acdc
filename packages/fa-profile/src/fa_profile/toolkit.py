"""Finds NVIDIA's programs."""

import os
import shutil
import sys
from pathlib import Path


def find_tool(name: str) -> str | None:
    """The program from NVIDIA's wheel, else the one on PATH, else the CUDA toolkit's."""
    wheels = [str(folder) for entry in sys.path for folder in Path(entry).glob("nvidia/*/bin")]
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which(name, path=os.pathsep.join([*wheels, *os.get_exec_path(), toolkit]))
