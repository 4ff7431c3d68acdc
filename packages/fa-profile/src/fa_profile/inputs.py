"""Streams a text file line by line, and names the place when something in it is wrong."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from fa_profile.command import CommandError

MAX_LINE_CHARS = 1 << 20
MAX_WARNINGS = 20


class InputError(CommandError, ValueError):
    """A file that cannot be read as what it should be."""

    def __init__(self, source: str, line: int | None, cause: str) -> None:
        super().__init__(located(source, line, cause))


class Warnings:
    """The first few warnings about a file, and a count of the rest."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._kept: list[str] = []
        self._dropped = 0

    def add(self, line: int, message: str) -> None:
        if len(self._kept) < MAX_WARNINGS:
            self._kept.append(located(self._source, line, message))
        else:
            self._dropped += 1

    def messages(self) -> tuple[str, ...]:
        rest = located(self._source, None, f"{self._dropped} more warnings")
        return (*self._kept, rest) if self._dropped else tuple(self._kept)


def located(source: str, line: int | None, message: str) -> str:
    return f"{source}: {message}" if line is None else f"{source}, line {line}: {message}"


def source_name(path: str | Path) -> str:
    return "<stdin>" if path == "-" else str(path)


def starts_with(path: str | Path, *magics: bytes) -> bool:
    """Whether a regular file opens with one of `magics`. Looking at a pipe would consume it."""
    if path == "-" or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(max(map(len, magics))).startswith(magics)


def as_lines(text: str | Iterable[str]) -> Iterable[str]:
    return io.StringIO(text, newline=None) if isinstance(text, str) else text


def read_lines(path: str | Path) -> Iterator[str]:
    """The lines of a UTF-8 file, or of stdin for "-". Refuses an empty or binary one."""
    source = source_name(path)
    target = sys.stdin.fileno() if path == "-" else path
    number = 0
    with open(target, encoding="utf-8-sig", errors="replace", closefd=path != "-") as file:
        while line := file.readline(MAX_LINE_CHARS + 1):
            number += 1
            if "\0" in line:
                raise InputError(source, number, "binary or UTF-16 data; expected UTF-8 text")
            if len(line) > MAX_LINE_CHARS:
                raise InputError(source, number, f"line longer than {MAX_LINE_CHARS:,} characters")
            yield line
    if number == 0:
        raise InputError(source, None, "the file is empty")
