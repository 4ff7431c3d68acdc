"""FlashAttention for PyTorch, compiled on demand."""

import ast
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fa_kernels.api.attention import (
        flash_attn_func,
        flash_attn_varlen_func,
        flash_attn_with_kvcache,
    )
    from fa_kernels.api.direct import forward, forward_timed
    from fa_kernels.api.flex import flex_attention
    from fa_kernels.api.merge import merge_attention
    from fa_kernels.api.packed import (
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
    )
    from fa_kernels.api.precompile import precompile
    from fa_kernels.api.quantize import quantize_fp8
    from fa_kernels.api.sdpa import scaled_dot_product_attention
    from fa_kernels.autograd.invariance import batch_invariant
    from fa_kernels.emulator.backend import emulate
    from fa_kernels.integrations.activation import activate
    from fa_kernels.integrations.flash_attn import install_as_flash_attn
    from fa_kernels.integrations.huggingface import register_transformers

__version__ = "0.1.0"

__all__ = [
    "activate",
    "batch_invariant",
    "emulate",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "forward",
    "forward_timed",
    "install_as_flash_attn",
    "merge_attention",
    "precompile",
    "quantize_fp8",
    "register_transformers",
    "scaled_dot_product_attention",
]

# Each name loads on first use, from where the imports above say, so the compiler needs no torch.
_MODULES = {
    alias.name: str(node.module)
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    _join_torchs_registry()
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _join_torchs_registry() -> None:
    """So that `torch.nn.attention.activate_flash_attention_impl("fa_kernels")` is `activate()`."""
    if attention := sys.modules.get("torch.nn.attention"):
        attention.register_flash_attention_impl(
            __name__, register_fn=lambda: sys.modules[__name__].activate()
        )


_join_torchs_registry()
