"""The per-field table behind every spelling, derived from a dataclass's own declaration."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import cache
from typing import Any, get_type_hints

NUMBER = "[0-9]{1,18}"


@dataclasses.dataclass(frozen=True)
class Field:
    """One `bool`, `int` or `IntEnum` field of a config or of the traits."""

    name: str
    type: type[Any]
    default: int | None

    @property
    def absent(self) -> int:
        """The value meant by a name that leaves this field out: off, or a number's default.

        A name written before a switch existed thus still means the kernel without it.
        """
        if self.type is int:
            return self.default or 0
        return min(self.type) if issubclass(self.type, IntEnum) else False

    @property
    def pattern(self) -> str:
        if issubclass(self.type, IntEnum):
            return "|".join(member.name.lower() for member in self.type)
        return NUMBER

    def write(self, value: int) -> str:
        return value.name.lower() if isinstance(value, IntEnum) else str(value)

    def read(self, text: str) -> int:
        """Reads a number, `true`, `false` or an enum member's name, given in lower case."""
        if issubclass(self.type, IntEnum):
            choices: dict[str, int] = {self.write(member): member for member in self.type}
            choices |= {str(member.value): member for member in self.type}
        elif self.type is bool:
            choices = {"true": True, "false": False, "1": True, "0": False}
        elif re.fullmatch(NUMBER, text):
            return int(text)
        else:
            raise ValueError(f"{self.name} must be a whole number, not {text!r}")
        if text not in choices:
            raise ValueError(f"{self.name} must be one of {', '.join(choices)}, not {text!r}")
        return choices[text]


@dataclasses.dataclass(frozen=True)
class Word:
    """A word of a name: a switch such as `async`, or a template such as `load_{}_{}_{}_tiles`."""

    template: str
    fields: tuple[Field, ...]

    @property
    def is_switch(self) -> bool:
        return self.fields[0].type is bool

    @property
    def is_required(self) -> bool:
        return any(field.type is int and field.default is None for field in self.fields)

    @property
    def pattern(self) -> str:
        return self.template.format(*(f"({field.pattern})" for field in self.fields))

    def write(self, record: object) -> str | None:
        """The word for `record`, or None where the field is off."""
        values = [getattr(record, field.name) for field in self.fields]
        if self.is_switch:
            return self.template if values[0] else None
        if not any(values) and all(f.type is int and f.default == 0 for f in self.fields):
            return None
        return self.template.format(*map(Field.write, self.fields, values))

    def read(self, text: str) -> dict[str, int] | None:
        """The values that `text` sets, or None if it is another word."""
        match = re.fullmatch(self.pattern, text)
        if match is None:
            return None
        if self.is_switch:
            return {self.fields[0].name: True}
        return {f.name: f.read(part) for f, part in zip(self.fields, match.groups(), strict=True)}

    def __str__(self) -> str:
        return self.template.format(*(f"<{field.name}>" for field in self.fields))


@cache
def fields_of(cls: type[Any]) -> tuple[Field, ...]:
    types = get_type_hints(cls)
    return tuple(
        Field(f.name, types[f.name], f.default if isinstance(f.default, int) else None)
        for f in dataclasses.fields(cls)
    )


def words_for(fields: Iterable[Field], templates: Mapping[str, str]) -> tuple[Word, ...]:
    """One word a field, named after it unless `templates` says otherwise.

    Fields given the same template share one word.
    """
    groups: dict[str, list[Field]] = {}
    for field in fields:
        if field.type is bool:
            usual = field.name
        elif field.type is int:
            usual = field.name + "_{}"
        else:
            usual = "{}_" + field.name
        groups.setdefault(templates.get(field.name, usual.lower()), []).append(field)
    return tuple(Word(template, tuple(group)) for template, group in groups.items())


def write_words(words: Iterable[Word], record: object) -> list[str]:
    return [text for word in words if (text := word.write(record))]


def read_words(words: tuple[Word, ...], texts: Iterable[str]) -> dict[str, Any]:
    """The value of every field of `words`, from lower-case words in any order."""
    given: dict[str, int] = {}
    for text in texts:
        values = next(filter(None, (word.read(text) for word in words)), None)
        if values is None:
            known = ", ".join(map(str, words))
            raise ValueError(f"unknown feature {text[:80]!r}: known are {known}")
        if given.keys() & values.keys():
            raise ValueError(f"feature {text!r} sets {', '.join(values)} a second time")
        given |= values
    for word in words:
        if word.is_required and word.fields[0].name not in given:
            raise ValueError(f"the feature {word} is missing")
    return {field.name: field.absent for word in words for field in word.fields} | given


def check_types(record: object) -> None:
    """Exact types only: `True` and `1` compare equal but are spelled differently."""
    cls: type = type(record)
    for field in fields_of(cls):
        value = getattr(record, field.name)
        if type(value) is not field.type:
            raise TypeError(f"{field.name} must be of type {field.type.__name__}, not {value!r}")
