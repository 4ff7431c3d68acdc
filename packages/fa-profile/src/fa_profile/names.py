"""Kernel names for people: ours as configs, the references by label, the rest demangled."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from functools import lru_cache

from fa_configs.config import KernelConfig
from fa_configs.identity import KernelIdentity, find_symbol
from fa_configs.parsing import find_config

MAX_TABLE_NAME = 100

# In table order. "flash" alone says nothing: cuDNN's name and ours hold it too.
REFERENCES = {
    "REFERENCE_V2": re.compile(r"flash_fwd_(splitkv_)?kernel[<I]\w*Flash_fwd_kernel_traits"),
    "REFERENCE_V3": re.compile(r"FlashAttnFwdSm\d|compute_attn_ws"),
    "REFERENCE_CUDNN": re.compile(r"^cudnn_generated\w*_flash_fprop"),
}
_MANGLED = re.compile(r"_Z[\w.$]+", re.ASCII)


def reference_of(name: str) -> str | None:
    """The label of FlashAttention-2's, FlashAttention-3's or cuDNN's forward kernel."""
    return next((label for label, pattern in REFERENCES.items() if pattern.search(name)), None)


@lru_cache(maxsize=4096)
def identity_of(name: str) -> KernelIdentity | None:
    """What a name says about one of our kernels; None for anyone else's."""
    if "flash_" not in name and "KernelConfig" not in name:
        return None
    try:
        if identity := find_symbol(name):
            return identity
        config: KernelConfig | None = find_config(name) if "KernelConfig" in name else None
    except ValueError:
        return None  # a look-alike keeps its own name
    return None if config is None else KernelIdentity(config)


def display_name(name: str) -> str:
    return display_names([name])[name]


def display_names(names: Iterable[str]) -> dict[str, str]:
    """Our kernels as their config, then any traits and version; others demangled."""
    shown = {name: _describe(identity_of(name)) or name for name in names}
    return shown | _demangle([name for name, text in shown.items() if _MANGLED.fullmatch(text)])


def shorten(name: str) -> str:
    """Cuts the middle out of a long C++ name, for a table."""
    if len(name) <= MAX_TABLE_NAME or ("+" in name and "<" not in name):  # ours stay whole
        return name
    tail = MAX_TABLE_NAME // 4
    return f"{name[: MAX_TABLE_NAME - tail - 3]}...{name[-tail:]}"


def _describe(identity: KernelIdentity | None) -> str | None:
    if identity is None:
        return None
    extras = identity.symbol.removeprefix(KernelIdentity(identity.config).symbol)
    extras = extras.removeprefix("_for").removeprefix("_")
    return f"{identity.config} [{extras}]" if extras else str(identity.config)


def _demangle(names: list[str]) -> dict[str, str]:
    """Without binutils the names stay mangled."""
    program = shutil.which("c++filt") if names else None
    if program is None:
        return {}
    result = subprocess.run([program], input="\n".join(names), capture_output=True, text=True)
    lines = result.stdout.splitlines()
    return dict(zip(names, lines, strict=True)) if len(lines) == len(names) else {}
