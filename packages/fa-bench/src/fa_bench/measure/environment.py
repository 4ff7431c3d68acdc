"""What a measurement was taken on, for the result file."""

import platform
import subprocess
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

import torch

import fa_kernels
from fa_bench.measure.device import Gpu
from fa_kernels.tools import nvrtc_version

_PACKAGES = ("fa-kernels", "triton", "flash-attn", "flash-attn-3", "flash-attn-4")


def describe_environment(gpu: Gpu, clocks_locked: bool = False) -> dict[str, object]:
    return {
        "gpu": gpu.target.name,
        "arch": gpu.target.arch,
        **gpu.monitor.describe(),
        "clocks_locked": clocks_locked,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "commit": git_commit(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "nvrtc": ".".join(map(str, nvrtc_version())),
        **{name: version for name in _PACKAGES if (version := _installed_version(name))},
    }


def git_commit() -> str | None:
    """Of the checkout that tracks the kernels, with `-dirty` if edited. None for a wheel."""
    package = Path(fa_kernels.__file__)
    tracked = ["git", "ls-files", "--error-unmatch", package.name]
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        subprocess.run(tracked, cwd=package.parent, capture_output=True, check=True)
        return subprocess.check_output(describe, cwd=package.parent, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
