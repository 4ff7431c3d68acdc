"""Our kernels under the names of FlashAttention-2 and FlashAttention-3, for this process alone.

The modules beside this one hold the adapters. Here is how `import` and `importlib.metadata` come
to find them.
"""

import importlib
import importlib.abc
import importlib.metadata
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from fa_kernels import __version__

# The releases whose interfaces we follow. Comparisons of versions pass over the local part.
_LOCAL = f"+fa.kernels.{__version__}"
_DISTRIBUTIONS = {
    "flash_attn": (f"2.8.4{_LOCAL}", ("flash_attn",)),
    "flash_attn_3": (f"3.0.0{_LOCAL}", ("flash_attn_3", "flash_attn_interface")),
}
# Each importable name, and the module here that has its functions.
_MODULES = {
    "flash_attn": "version_2",
    "flash_attn.flash_attn_interface": "version_2",
    "flash_attn.bert_padding": "bert_padding",
    "flash_attn.layers": None,
    "flash_attn.layers.rotary": "rotary",
    "flash_attn.ops": None,
    "flash_attn.ops.triton": None,
    "flash_attn.ops.triton.rotary": "rotary",
    "flash_attn_3": None,
    "flash_attn_3.flash_attn_interface": "version_3",
    "flash_attn_interface": "version_3",
}
_VERSIONS = {name: version for version, names in _DISTRIBUTIONS.values() for name in names}
# These look for flash_attn once, as they are imported.
_LOOK_EARLY = ("diffusers", "transformers")


def install_as_flash_attn() -> None:
    """Makes `flash_attn` and `flash_attn_interface` importable, as adapters to our kernels.

    It writes no file, and hides an installed FlashAttention. Call it before importing the libraries
    that look for those names.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if taken := [name for name in _VERSIONS if sys.modules.get(name)]:
        raise RuntimeError(f"{taken[0]} is already imported: call install_as_flash_attn() first")
    if early := [name for name in _LOOK_EARLY if name in sys.modules]:
        warnings.warn(
            f"{' and '.join(early)} looked for flash_attn on import, and will not look again: "
            "call install_as_flash_attn() first, or run the script with python -m fa_kernels",
            stacklevel=2,
        )
    sys.meta_path.insert(0, _Finder())


def adapters_in(module: ModuleType) -> dict[str, Any]:
    """What it defines or wraps, and not what it only imports."""
    return {
        name: value
        for name, value in vars(module).items()
        if "flash_attn" in name or getattr(value, "__module__", None) == module.__name__
    }


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        version, modules = _DISTRIBUTIONS[name]
        summary = "Adapters to fa_kernels, which is not FlashAttention's own package"
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            f"Summary: {summary}\n",
            "top_level.txt": "\n".join(modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        return ModuleSpec(name, self, origin=__file__, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(__file__=__file__, __version__=_VERSIONS[name.partition(".")[0]])
        if source := _MODULES[name]:
            vars(module).update(adapters_in(importlib.import_module(f"{__name__}.{source}")))
        if name == "flash_attn":  # programs reach it as an attribute, without importing it
            importlib.import_module("flash_attn.flash_attn_interface")

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        for name in _DISTRIBUTIONS:
            if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == name:
                yield _Distribution(name)
