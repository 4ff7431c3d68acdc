"""Rows as a table, CSV or JSON. None is unknown: `n/a`, an empty cell and `null`."""

import argparse
import csv
import itertools
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, TextIO

from prettytable import PrettyTable

from fa_profile.command import CommandError, printable

Format = Literal["table", "csv", "json"]
Row = Mapping[str, object]

MAX_TABLE_ROWS = 2000
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Column:
    key: str  # in the rows and in JSON
    title: str  # heads the table and the CSV
    spec: str = ""  # how the table formats a number, such as ".2f"; CSV and JSON keep every digit
    only: tuple[Format, ...] = ("table", "csv", "json")


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    """Adds --csv and --json (as `format`) and --output."""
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
    parser.add_argument("--output", type=Path, metavar="FILE", help="save to FILE, not to stdout")


def quotient(top: float | None, bottom: float | None, scale: float = 1) -> float | None:
    """A cell that is unknown if either of its terms is."""
    return scale * top / bottom if top is not None and bottom else None


def emit(columns: Sequence[Column], rows: Iterable[Row], arguments: argparse.Namespace) -> None:
    """Writes the rows as the flags of `add_output_flags` ask."""
    with open_output(arguments) as file:
        write_rows(columns, rows, arguments.format, file)


def open_output(arguments: argparse.Namespace) -> AbstractContextManager[TextIO]:
    path: Path | None = arguments.output
    if path is None:
        return nullcontext(sys.stdout)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("w", encoding="utf-8", newline="")


def check_output(arguments: argparse.Namespace, inputs: Iterable[str | Path]) -> None:
    """Refuses an --output that would overwrite one of the command's inputs."""
    output: Path | None = arguments.output
    for path in inputs:
        if output and output.is_file() and Path(path).is_file() and output.samefile(path):
            raise CommandError(f"--output {output} would overwrite the input; name another file")


def write_rows(columns: Sequence[Column], rows: Iterable[Row], form: Format, file: TextIO) -> None:
    """Writes the columns that `form` shows. A key that a row lacks is unknown."""
    writer = {"table": _write_table, "csv": _write_csv, "json": _write_json}[form]
    writer([column for column in columns if form in column.only], rows, file)


def _write_table(columns: Sequence[Column], rows: Iterable[Row], file: TextIO) -> None:
    remaining = iter(rows)
    shown = list(itertools.islice(remaining, MAX_TABLE_ROWS))
    table = PrettyTable([column.title for column in columns])
    for column in columns:
        is_text = any(isinstance(row.get(column.key), str | tuple) for row in shown)
        table.align[column.title] = "l" if is_text else "r"
    for row in shown:
        table.add_row([table_cell(row.get(column.key), column.spec) for column in columns])
    print(table, file=file)
    if next(remaining, None) is not None:
        print(f"Only the first {MAX_TABLE_ROWS} rows; --csv and --json give all.", file=file)


def table_cell(value: object, spec: str) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return format(value, spec)
    return printable("\n".join(value) if isinstance(value, tuple) else str(value))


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
