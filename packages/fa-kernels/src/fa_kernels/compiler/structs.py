"""Reads C++ structs out of their headers as ctypes structures, so that each is declared once."""

import ctypes
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fa_kernels.compiler.headers import INCLUDE

SCALARS = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
}
_MEMBERS = re.compile(r"\s*(?:const )?([\w:]+)(\*?) ([\w\[\], ]+);")  # `u64 a, b[4];`


class StructReader:
    """A struct must start with its data members: scalars, pointers, arrays and other such structs.

    Headers are named from `root`. `known` has the types that none of them spells out.
    """

    def __init__(self, root: Path, known: Mapping[str, Any] | None = None) -> None:
        self._root, self._known = root, {**SCALARS, **(known or {})}
        self._found: dict[tuple[str, str], Any] = {}

    def read(self, header: str, name: str) -> Any:
        if (struct := self._known.get(name) or self._find(header, name)) is None:
            raise TypeError(f"{header} has no struct {name}, nor has any header that it includes")
        return struct

    def _find(self, header: str, name: str) -> Any:
        if (header, name) not in self._found:
            code = re.sub("//.*", "", (self._root / header).read_text(encoding="utf-8"))
            if start := re.search(rf"\bstruct {name}(?: : (\w+))? {{", code):
                base = self.read(header, start[1])._fields_ if start[1] else []
                fields = [*base, *self._fields(header, code, start.end())]
                struct: Any = type(name, (ctypes.Structure,), {"_fields_": fields})
            else:
                found = (self._find(each, name) for each in INCLUDE.findall(code))
                struct = next(filter(None, found), None)
            self._found[header, name] = struct
        return self._found[header, name]

    def _fields(self, header: str, code: str, position: int) -> Iterator[tuple[str, Any]]:
        while members := _MEMBERS.match(code, position):
            kind, position = members[1], members.end()
            ctype = ctypes.c_void_p if members[2] else self.read(header, kind)
            for name, length in re.findall(r"(\w+)(?:\[(\w+)\])?", members[3]):
                if constant := re.search(rf"constexpr int {length} = (\d+);", code):
                    length = constant[1]
                yield name, ctype * int(length) if length else ctype
