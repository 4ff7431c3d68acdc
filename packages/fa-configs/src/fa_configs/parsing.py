"""Reads a config back from any of its spellings."""

import re
from typing import Any

from fa_configs.config import CONFIG_CLASSES, NO_FEATURES, KernelConfig
from fa_configs.enums import DType
from fa_configs.fields import Field, read_words
from fa_configs.identity import find_symbol

# A tuple opens with a type such as bf16. A stray `+` is kept, to be refused as a feature.
_SHORT_FORM = r"\(\s*([a-z]+[0-9]+\s*,[^()]*)\)\s*:\s*(\w*(?:\s*\+\s*\w*)*)"
_CAST = re.compile(r"^\([\w: ]+\)\s*")
# An Itanium literal is L, a type, a value and E: `Li128E`, `Lb1E`, `LN3c1010ScalarTypeE5E`.
_MANGLED_LITERAL = r"l(?:[a-z]|n[a-z0-9_]{0,20}?scalartypee)([0-9]+)e"


def parse_kernel_name_into_config(name: str) -> KernelConfig:
    """Reads a short form, a C++ aggregate or a symbol, alone or inside longer text.

    Raises `ValueError` if there is none, or if it is misspelt. The config is not validated.
    """
    config = find_config(name)
    if config is None:
        raise ValueError(
            f"no kernel config in {name[:200]!r}: expected a name like "
            f"'(FP16, 128, 64, 64, 4): async+eager+swizzled+load_0_2_2_tiles'"
        )
    return config


def find_config(name: str) -> KernelConfig | None:
    """As `parse_kernel_name_into_config`, but None for text that is not a config's name at all."""
    text = " ".join(name.lower().split())
    try:
        identity = find_symbol(text)
        return identity.config if identity else _find_aggregate(text) or _find_short_form(text)
    except ValueError as error:
        raise ValueError(f"cannot read the kernel config in {name[:200]!r}: {error}") from None


def _find_short_form(text: str) -> KernelConfig | None:
    match = re.search(_SHORT_FORM, text)
    if match is None:
        return None
    before = text[: match.start()].rstrip()
    candidates = [cls for cls in CONFIG_CLASSES if before.endswith(cls.prefix())]
    cls = max(candidates, key=lambda candidate: len(candidate.prefix()))

    fields, items = cls.tuple_fields(), match[1].split(",")
    if len(items) != len(fields):
        names = ", ".join(field.name for field in fields)
        raise ValueError(f"the tuple must be ({names}), but has {len(items)} values")
    stray = re.match(r"[ ,]+(\w+)", text[match.end() :])
    if stray and any(word.read(stray[1]) for word in cls.words()):
        raise ValueError(f"features are joined by '+', and {stray[1]!r} is not")

    features = [] if match[2] == NO_FEATURES else [word.strip() for word in match[2].split("+")]
    return cls(**_read_values(fields, items), **read_words(cls.words(), features))


def _find_aggregate(text: str) -> KernelConfig | None:
    for cls in CONFIG_CLASSES:
        name = cls.__name__.lower()
        if match := re.search(rf"{name} ?\{{([^{{}}]*)\}}", text):
            return _from_aggregate(cls, match[1].split(","))
        if match := re.search(rf"{name}((?:{_MANGLED_LITERAL})+)e", text):
            return _from_aggregate(cls, re.findall(_MANGLED_LITERAL, match[1]))
    return None


def _from_aggregate(cls: type[KernelConfig], items: list[str]) -> KernelConfig:
    fields = cls.fields()
    if not cls.TUPLE_SIZE <= len(items) <= len(fields):
        raise ValueError(
            f"{cls.__name__} takes {cls.TUPLE_SIZE} to {len(fields)} values, not {len(items)}"
        )
    # g++ drops trailing zeros when it mangles a name.
    dropped: dict[str, Any] = {field.name: field.absent for field in fields[len(items) :]}
    return cls(**_read_values(fields[: len(items)], items), **dropped)


def _read_values(fields: tuple[Field, ...], items: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field, item in zip(fields, items, strict=True):
        text = _CAST.sub("", item.strip())
        if field.type is DType and not text.isdigit():
            values[field.name] = DType.parse(text)
        else:
            values[field.name] = field.read(text.rpartition("::")[2])
    return values
