"""Rows as a table, CSV or JSON. None is unknown: `n/a`, an empty cell and `null`."""

import argparse
import csv
import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import TextIO, cast

from fa_configs.files import open_atomically
from fa_profile.command import CommandError, printable
from fa_profile.table import Column as Column
from fa_profile.table import Fit as Fit
from fa_profile.table import Format as Format
from fa_profile.table import Legend as Legend
from fa_profile.table import Row as Row
from fa_profile.table import table_cell as table_cell
from fa_profile.table import write_note as write_note
from fa_profile.table import write_table

MAX_TABLE_ROWS = 2000
_FORMULA_STARTS = ("=", "+", "-", "@")


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    """Adds --csv and --json (as `format`), --wide and --output."""
    choice = parser.add_mutually_exclusive_group()
    for name in ("csv", "json"):
        choice.add_argument(
            f"--{name}",
            dest="format",
            action="store_const",
            const=name,
            default="table",
            help=f"write {name.upper()} instead of a table",
        )
    parser.add_argument("--wide", action="store_true", help="every column, and whole names")
    parser.add_argument("--output", metavar="FILE", help="save to FILE, or into a folder")
    parser.set_defaults(after_parsing=partial(_name_output, parser.prog.split()[-1]))


def file_in(destination: str, name: str) -> Path:
    """The destination or, if it is a folder or ends in a slash, the file `name` inside it."""
    is_folder = destination.endswith(os.sep) or os.path.isdir(destination)
    return Path(destination, name) if is_folder else Path(destination)


def _name_output(command: str, arguments: argparse.Namespace) -> None:
    if arguments.output is not None:
        suffix = "txt" if arguments.format == "table" else arguments.format
        arguments.output = file_in(arguments.output, f"{command}.{suffix}")


def quotient(top: float | None, bottom: float | None, scale: float = 1) -> float | None:
    """A cell that is unknown if either of its terms is."""
    return scale * top / bottom if top is not None and bottom else None


def emit(columns: Sequence[Column], rows: Iterable[Row], arguments: argparse.Namespace) -> None:
    """Writes the rows as the flags of `add_output_flags` ask."""
    with open_output(arguments) as file:
        write_rows(columns, rows, arguments.format, file, arguments.wide)


def emit_lines(lines: Iterable[str], arguments: argparse.Namespace) -> None:
    with open_output(arguments) as file:
        file.writelines(f"{printable(line)}\n" for line in lines)


@contextmanager
def open_output(arguments: argparse.Namespace) -> Iterator[TextIO]:
    """Stdout, or the file of --output, which keeps its old text until the block has ended well."""
    if arguments.output is None:
        yield sys.stdout
        return
    with open_atomically(
        arguments.output, "w", encoding="utf-8", errors="backslashreplace", newline=""
    ) as file:
        yield cast(TextIO, file)


def check_writable(*paths: Path | None) -> None:
    """Refuses a bad destination before the measuring, not after it."""
    given = [path for path in paths if path is not None]
    for path in given:
        nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
        if path.is_dir():
            raise CommandError(f"{path} is a folder; name a file")
        if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
            raise CommandError(f"cannot write {path}, because of {nearest}")
    if len({path.resolve() for path in given}) < len(given):
        raise CommandError("two outputs name the same file")


def check_output(arguments: argparse.Namespace, inputs: Iterable[str | Path]) -> None:
    """Refuses an --output that would overwrite one of the command's inputs."""
    output: Path | None = arguments.output
    for path in inputs:
        if output and output.is_file() and Path(path).is_file() and output.samefile(path):
            raise CommandError(f"--output {output} would overwrite the input; name another file")


def write_rows(
    columns: Sequence[Column],
    rows: Iterable[Row],
    form: Format,
    file: TextIO,
    wide: bool = False,
    legend: Legend | None = None,
) -> None:
    """Writes the columns that `form` shows. A key that a row lacks is unknown."""
    columns = [column for column in columns if form in column.only]
    if form != "table":
        return (_write_csv if form == "csv" else _write_json)(columns, rows, file)
    remaining = iter(rows)
    write_table(columns, list(itertools.islice(remaining, MAX_TABLE_ROWS)), file, wide, legend)
    if next(remaining, None) is not None:
        print(f"Only the first {MAX_TABLE_ROWS} rows; --csv and --json give all.", file=file)


def _write_csv(columns: Sequence[Column], rows: Iterable[Row], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_csv_text(column.title) for column in columns)
    keys = [column.key for column in columns]
    for row in rows:
        cells = map(row.get, keys)
        writer.writerow([_csv_text(c) if isinstance(c, (str, tuple)) else c for c in cells])


@lru_cache(maxsize=1024)
def _csv_text(value: str | tuple[str, ...]) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    text = printable("; ".join(value) if isinstance(value, tuple) else value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _write_json(columns: Sequence[Column], rows: Iterable[Row], file: TextIO) -> None:
    """One object a line, so that no copy of the whole list is held."""
    keys = [column.key for column in columns]
    encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode
    file.write("[")
    separator = "\n"
    for row in rows:
        record = {key: row.get(key) for key in keys}
        try:
            text = encode(record)
        except ValueError:  # JSON has no NaN or infinity
            text = encode(json.loads(json.dumps(record), parse_constant=lambda _: None))
        file.write(separator + text)
        separator = ",\n"
    file.write("\n]\n")
