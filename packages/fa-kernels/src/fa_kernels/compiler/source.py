"""Writes the few lines of C++ that turn a kernel template into one kernel."""

import ctypes
import dataclasses
import enum
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# NVRTC has no offsetof, and the emulator's host compiler has no __INTADDR__.
_OFFSET_OF = """\
#ifdef __CUDACC_RTC__
#define FA_OFFSET_OF(Type, field) __INTADDR__(&static_cast<Type*>(nullptr)->field)
#else
#define FA_OFFSET_OF __builtin_offsetof
#endif"""


@dataclasses.dataclass(frozen=True)
class KernelSource:
    """A translation unit with one kernel in it, and the CTA that the kernel needs."""

    symbol: str
    text: str = dataclasses.field(repr=False)
    threads: int
    shared_bytes: int
    own_dirs: tuple[Path, ...] = ()  # a user's headers, which are found before ours


def instantiate(
    *,
    symbol: str,
    header: str,
    kernel: str,
    structs: Mapping[str, Any],
    params: type[ctypes.Structure],
    threads: int,
    shared_bytes: int,
    preamble: str = "",
) -> KernelSource:
    """Define the C++ type `kernel` from `header` as the entry point `symbol`.

    Each dataclass value in `structs` becomes a struct of constants, named by its key, for `kernel`
    to use: "fa::hopper::Forward<Config, Traits>". Static asserts hold the kernel to what Python
    believes about its CTA and about the layout of `params`. `preamble` is C++ that the header
    itself needs.
    """
    lines = [*preamble.splitlines(), f'#include "{header}"', ""]
    for name, value in structs.items():
        members = (_member(f.name, getattr(value, f.name)) for f in dataclasses.fields(value))
        lines += [f"struct {name} {{", *(f"  {member};" for member in members), "};", ""]
    lines += [f"using Kernel = {kernel};", f"FA_KERNEL({symbol}, Kernel)", ""]
    beliefs = [
        f"Kernel::kThreads == {threads}",
        f"Kernel::kSharedBytes == {shared_bytes}",
        # ctypes cannot over-align a struct, so C++ may add padding at the end.
        f"sizeof(Kernel::Params) - {ctypes.sizeof(params)} < alignof(Kernel::Params)",
    ]
    for path, (offset, size) in leaf_fields(params).items():
        beliefs.append(f"FA_OFFSET_OF(Kernel::Params, {path}) == {offset}")
        beliefs.append(f"sizeof(static_cast<Kernel::Params*>(nullptr)->{path}) == {size}")
    lines += [_OFFSET_OF]
    lines += [f'static_assert({belief}, "Python expects {belief}");' for belief in beliefs]
    return KernelSource(symbol, "\n".join(lines) + "\n", threads, shared_bytes)


def with_definitions(source: KernelSource, definitions: str) -> KernelSource:
    """Adds C++ that may use the header, and that the kernel sees when it is instantiated."""
    before, marker, after = source.text.partition("using Kernel = ")
    return dataclasses.replace(source, text=f"{before}{definitions}\n{marker}{after}")


@functools.cache
def leaf_fields(struct: type[ctypes.Structure]) -> Mapping[str, tuple[int, int]]:
    """Each field's byte offset and size, by its path. Nested fields have paths like "q.stride"."""
    leaves: dict[str, tuple[int, int]] = {}
    for name, kind, *_ in struct._fields_:
        offset = getattr(struct, name).offset
        if issubclass(kind, ctypes.Structure):
            leaves |= {f"{name}.{p}": (offset + at, n) for p, (at, n) in leaf_fields(kind).items()}
        else:
            leaves[name] = offset, ctypes.sizeof(kind)
    return leaves


def _member(name: str, value: object) -> str:
    match value:
        case enum.Enum() if name == "dtype":
            return f"using Element = fa::{value.name.lower()}"
        case enum.Enum():
            enumerator = f"fa::{type(value).__name__}::{value.name.lower()}"
            return f"static constexpr auto {name} = {enumerator}"
        case bool():
            return f"static constexpr bool {name} = {str(value).lower()}"
        case int():
            return f"static constexpr {'int' if abs(value) < 2**31 else 'auto'} {name} = {value}"
    raise TypeError(f"{name}={value!r} has no C++ spelling: use a bool, an int or an enum")
