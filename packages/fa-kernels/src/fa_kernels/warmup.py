"""Compiles kernels ahead of their first use."""

from fa_configs.defaults import default_config
from fa_configs.enums import DType
from fa_configs.identity import KernelIdentity
from fa_configs.traits import Traits
from fa_kernels.compiler.compile import compile_many
from fa_kernels.compiler.nvrtc import CompileError
from fa_kernels.planning.sources import source_for


def precompile(*, arch: str) -> None:
    sources = [
        source_for(KernelIdentity(default_config(arch, dtype, d_head, traits), traits))
        for dtype in DType
        for d_head in (64, 128, 256)
        for traits in (Traits(), Traits(causal=True))
    ]
    for result in compile_many(sources, arch):
        if isinstance(result, CompileError):
            raise result
