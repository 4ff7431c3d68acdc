"""Turns the machine's report of a fault into an exception with source lines."""

import re
import shutil
import subprocess
from pathlib import Path

from fa_kernels.emulator.host_compiler import GENERATED_FILE, TWIN_ROOT

_CALL_STACK = re.compile(r"\n@(.*)")
_SOURCE_LINE = re.compile(r"^(.+):([1-9]\d*)", re.MULTILINE)


class KernelFault(RuntimeError):
    """A kernel did something that is wrong on a GPU, even if it might get away with it there."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


def fault_from(report: str, symbol: str, library: Path, seed: int) -> KernelFault:
    kind, description = report.split("\n", 1)
    description = _CALL_STACK.sub(lambda m: _source_lines(library, m[1].split()), description)
    return KernelFault(f"{kind} in {symbol} (seed {seed}):\n{description}", kind)


def _source_lines(library: Path, offsets: list[str]) -> str:
    """The calls that led to a fault, innermost first. addr2line comes with g++'s linker."""
    if not offsets or not shutil.which("addr2line"):
        return ""
    command = ["addr2line", "--inlines", "--exe", str(library), *offsets]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    places = [(Path(path), line) for path, line in _SOURCE_LINE.findall(listing)]
    return "".join(
        f"\n    at {path.parent.name}/{path.name}:{line}"
        for path, line in places
        if path.name != GENERATED_FILE and path.parts[-3:-1] != (TWIN_ROOT.name, "ptx")
    )
