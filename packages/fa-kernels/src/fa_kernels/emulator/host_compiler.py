"""Builds the machine, and each kernel against the twin of ptx/, with the host's C++ compiler."""

import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fa_kernels.compiler.cache import cached
from fa_kernels.compiler.headers import CSRC, included_headers
from fa_kernels.compiler.nvrtc import CompileError
from fa_kernels.compiler.source import KernelSource

TWIN_ROOT = Path(__file__).resolve().parent
GENERATED_FILE = "generated.cpp"

_OPTIONS = (
    "-std=c++20",
    "-march=native",
    "-shared",
    "-fPIC",
    "-pipe",
    "-fno-strict-aliasing",
    "-fno-omit-frame-pointer",  # faults walk the call stack
)
_MACHINE_OPTIONS = (*_OPTIONS, "-O2", "-ftree-vectorize", "-fno-semantic-interposition")
# A kernel runs for milliseconds, so it is built for a short compile and exact source lines.
_KERNEL_OPTIONS = (
    *_OPTIONS,
    "-Og",
    "-g1",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-ffp-contract=off",
    "-fwrapv",
    "-Wno-invalid-offsetof",  # Problem has a base class
    "-fsanitize=integer-divide-by-zero",  # handled in machine/faults.cpp
    "-nostdlib",
)


def build_machine() -> Path:
    """The library that runs kernels. Its files are one translation unit, which builds fastest."""
    parts = sorted(TWIN_ROOT.glob("machine/*.cpp"))
    text = "".join(f'#include "machine/{part.name}"\n' for part in parts)
    return _build("machine", text, _MACHINE_OPTIONS, [TWIN_ROOT], libraries=["-ldl"])


def build_kernel(source: KernelSource) -> Path:
    """The library of one kernel. It is the same for every architecture."""
    return _build(source.symbol, source.text, _KERNEL_OPTIONS, [*source.own_dirs, TWIN_ROOT, CSRC])


def _build(
    name: str,
    text: str,
    options: Sequence[str],
    include_dirs: Sequence[Path],
    libraries: Sequence[str] = (),
) -> Path:
    compiler = os.environ.get("CXX") or "c++"

    def build() -> Mapping[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, GENERATED_FILE).write_text(text, encoding="utf-8")
            includes = [f"-I{path}" for path in include_dirs]
            arguments = [*options, *includes, GENERATED_FILE, "-o", "library.so", *libraries]
            _run(compiler, arguments, f"compile {name} for the emulator", folder)
            return {"library.so": Path(folder, "library.so").read_bytes()}

    inputs = [
        _fingerprint(compiler),
        *options,
        text,
        *included_headers(text, include_dirs).values(),
    ]
    return cached(f"emulated-{name}", inputs, build) / "library.so"


@functools.cache
def _fingerprint(compiler: str) -> str:
    """The predefined macros, which name the compiler's version and this CPU's extensions."""
    arguments = ["-std=c++20", "-march=native", "-dM", "-E", "-xc++", os.devnull]
    macros = _run(compiler, arguments, "compile C++20 (the emulator needs g++ 11 or newer)")
    return "\n".join(sorted(macros.splitlines()))


def _run(compiler: str, arguments: Sequence[str], purpose: str, folder: str | None = None) -> str:
    try:
        done = subprocess.run(
            [*shlex.split(compiler), *arguments], cwd=folder, capture_output=True, text=True
        )
    except OSError as error:
        raise RuntimeError(
            f"The emulator needs a C++20 compiler, and cannot run '{compiler}' ({error.strerror}). "
            "Install g++ 11 or newer (apt install g++), or set CXX to the compiler's path."
        ) from None
    if done.returncode != 0:
        raise CompileError(f"'{compiler}' could not {purpose}:\n{done.stderr}")
    return done.stdout
