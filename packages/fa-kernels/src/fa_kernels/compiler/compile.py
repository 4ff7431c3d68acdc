"""Compiles kernels through the cache."""

import dataclasses
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from fa_configs.architectures import ARCHITECTURES, HOPPER, architecture_for, get_architecture
from fa_kernels.compiler import nvrtc
from fa_kernels.compiler.cache import cached
from fa_kernels.compiler.headers import CSRC, included_headers
from fa_kernels.compiler.nvrtc import CompileError
from fa_kernels.compiler.source import KernelSource

# No fast math: the wrappers in ptx/ say where they approximate.
_OPTIONS = ("-std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v")
_SERIALIZED_WGMMA = re.compile(r"wgmma\S* instructions are serialized")


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    """A kernel's entry in the cache. The folder also holds its source, as kernel.cu."""

    source: KernelSource
    arch: str
    folder: Path

    @property
    def cubin_path(self) -> Path:
        return self.folder / "kernel.cubin"

    @property
    def log_path(self) -> Path:
        return self.folder / "ptxas.log"

    @property
    def cubin(self) -> bytes:
        return self.cubin_path.read_bytes()

    @property
    def log(self) -> str:
        return self.log_path.read_text(encoding="utf-8")


def architecture_to_compile(major: int, minor: int) -> str:
    """A GPU's own architecture or, if NVRTC is too old for it, an earlier one that it also runs."""
    own = architecture_for(major, minor)
    earlier = [
        arch
        for arch in reversed(ARCHITECTURES.values())
        if (major, 0) <= arch.capability < (major, minor) and arch.name != HOPPER
    ]
    for arch in (own, *earlier):
        if arch.capability in nvrtc.capabilities():
            return arch.name
    raise _unknown_to_nvrtc(own.name)


def compile_kernel(source: KernelSource, arch: str, line_info: bool = False) -> CompiledKernel:
    """The cubin of `source` for an architecture such as "sm_90a". Raises `CompileError`."""
    if get_architecture(arch).capability not in nvrtc.capabilities():
        raise _unknown_to_nvrtc(arch)
    kernel = CompiledKernel(source, arch, _through_cache(source, arch, "CUBIN", line_info))
    if _SERIALIZED_WGMMA.search(kernel.log):
        # The text names no kernel, so that Python shows it once and not once for each.
        warnings.warn(
            f"{nvrtc.description()} serialized the wgmma instructions of a Hopper kernel. Its "
            "results are right, but it runs slower than it should. Use a newer NVRTC or another "
            "config; `fa-bench ptxas` shows the compiler's reason.",
            RuntimeWarning,
            stacklevel=1,
        )
    return kernel


def compile_ptx(source: KernelSource, arch: str) -> str:
    """The PTX that ptxas is given for `source`."""
    folder = _through_cache(source, arch.replace("sm_", "compute_"), "PTX")
    return (folder / "kernel.ptx").read_text(encoding="utf-8").rstrip("\0")


def compile_many(
    sources: Iterable[KernelSource], arch: str
) -> Iterator[CompiledKernel | CompileError]:
    """Compile on every core, and yield in order. A refused kernel yields its error."""

    def attempt(source: KernelSource) -> CompiledKernel | CompileError:
        try:
            return compile_kernel(source, arch)
        except CompileError as error:
            return error

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(attempt, sources)


def _unknown_to_nvrtc(arch: str) -> CompileError:
    known = (architecture_for(*each).name for each in nvrtc.capabilities() if each >= (8, 0))
    return CompileError(
        f"{nvrtc.description()} cannot compile for {arch}: it knows {', '.join(known)}. "
        "A newer GPU needs a newer NVRTC, which a torch built for a newer CUDA brings."
    )


def _through_cache(
    source: KernelSource, arch: str, product: Literal["CUBIN", "PTX"], line_info: bool = False
) -> Path:
    options = [*_OPTIONS, f"-arch={arch}"]
    folders = [*source.own_dirs, CSRC]
    includes = [f"-I{folder}" for folder in folders]
    if line_info:  # which holds the headers' paths
        options, includes = [*options, "--generate-line-info", *includes], []

    def build() -> dict[str, bytes]:
        code, log = nvrtc.compile_text(source.text, source.symbol, [*options, *includes], product)
        text = source.text.encode()
        return {f"kernel.{product.lower()}": code, "ptxas.log": log, "kernel.cu": text}

    # The headers count by content and not by path, so a wheel and a checkout share entries.
    headers = included_headers(source.text, folders).values()
    inputs = [str(nvrtc.version()), *options, source.text, *headers]
    return cached(f"{arch}-{source.symbol}", inputs, build)
