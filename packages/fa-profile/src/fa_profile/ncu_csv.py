"""Reads the details, raw and per-kernel summary pages of `ncu --csv`."""

import csv
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fa_profile.inputs import InputError, Warnings, as_lines
from fa_profile.launches import MAX_LAUNCHES, METRICS, NcuLaunch, NcuProfile, unit_scale
from fa_profile.locales import DecimalMark, readings

# A spreadsheet may have saved the file with another delimiter: the one beside this title.
_HEADER = re.compile(r'kernel name *"? *([,;\t])|([,;\t]) *"? *kernel name *"?\s*$', re.IGNORECASE)
_ID = re.compile(r" *\d+(\.0)? *")  # pandas saves the raw page's IDs as floats
_METRIC_INDEX = {
    name.lower(): index
    for index, metric in enumerate(METRICS)
    for name in (metric.name, *metric.aliases)
}
_UNKNOWN_VALUES = {"", "n/a", "no data", "nan", "-nan", "inf", "(!) n/a", "(!) nan"}
# ncu counts whole nanoseconds and cycles, so three digits after a mark can only be a group.
_WHOLE_UNITS = {"ns", "nsecond", "cycle", "inst", "request"}


def parse_ncu_csv(
    text: str | Iterable[str], source: str = "<csv>", decimal: DecimalMark | None = None
) -> NcuProfile:
    """Reads ncu's CSV, as one string or as lines, skipping other output around the table.

    `decimal` names the decimal mark, for a file whose numbers do not settle it.
    """
    parser = _Parser(source, Warnings(source), decimal)
    for parser.line, line in enumerate(as_lines(text), 1):
        parser.read(line)
    return parser.finish()


class _Draft(NamedTuple):
    identity: tuple[str, str | None, str | None, int]  # the leading fields of NcuLaunch
    values: list[float | None]  # in the order of METRICS
    first_row: int  # a hash; on meeting that row again, another run's launch has begun


class _Undecided(NamedTuple):
    """A number, such as 1.420, that waits for the rest of the file to show the decimal mark."""

    draft: _Draft
    metric: int
    text: str
    scale: int
    line: int


class _Header:
    def __init__(self, titles: list[str], delimiter: str) -> None:
        self.delimiter = delimiter
        self.columns = {title.strip().lower(): index for index, title in enumerate(titles)}
        find = self.columns.get
        self.kernel = self.columns["kernel name"]
        self.id = find("id", find("process id", -1))
        self.key = [find(title) for title in ("id", "process id", "grid size", "block size")]
        self.metric = find("metric name")  # None on the raw page, where each metric is a column
        self.unit = find("metric unit", -1)
        self.value = find("metric value", find("average", -1))
        self.units: list[str] | None = None  # the raw page's second row
        self.metric_columns = [
            (column, _METRIC_INDEX[title])
            for title, column in self.columns.items()
            if title in _METRIC_INDEX
        ]
        if self.metric is None:
            self.complete = self.id >= 0 and any("__" in title for title in self.columns)
            self.width = max(column for title, column in self.columns.items() if title) + 1
        else:
            self.complete = min(self.id, self.unit, self.value) >= 0
            self.width = max(self.id, self.kernel, self.metric, self.unit, self.value) + 1

    def is_cut_short(self, cells: list[str], line: str) -> bool:
        """Cells past `width` are not read, and a rule's description there may span lines."""
        ends_in_a_cell = line.count('"') % 2 == 1 or line.endswith(f'"{self.delimiter}')
        return len(cells) < self.width + ends_in_a_cell

    def text(self, cells: list[str], title: str) -> str | None:
        column = self.columns.get(title, len(cells))
        return sys.intern(cells[column].strip()) if column < len(cells) else None


@dataclass
class _Parser:
    source: str
    warnings: Warnings
    decimal: DecimalMark | None
    decimal_line: int | None = None  # the line that settled `decimal`
    hints: set[DecimalMark] = field(default_factory=set)  # from metrics that are not kept
    undecided: list[_Undecided] = field(default_factory=list)
    header: _Header | None = None
    drafts: list[_Draft] = field(default_factory=list)
    by_key: dict[tuple[str, ...], _Draft] = field(default_factory=dict)
    line: int = 0

    def read(self, line: str) -> None:
        if line.startswith("=="):
            if line.startswith("==ERROR==") or "No kernels were profiled" in line:
                self.warnings.add(self.line, line.strip())
            return
        header = self.header
        cells = [] if header is None else self.split(line, header.delimiter)
        if header is not None and header.id < len(cells) and _ID.fullmatch(cells[header.id]):
            if line.startswith('"') or len(cells) > header.kernel:  # else the program's output
                self.on_row(header, cells, line)
        elif found := _HEADER.search(line):
            self.on_header(line, found[1] or found[2])
        elif header is not None and header.units is None and len(cells) >= header.width:
            header.units = [cell.strip() for cell in cells] if any(cells) or '"' in line else None

    def split(self, line: str, delimiter: str) -> list[str]:
        """Each line is parsed alone, so a stray quote in the program's output swallows nothing."""
        try:
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            raise self.error(f"not valid CSV: {error}") from None

    def on_header(self, line: str, delimiter: str) -> None:
        titles = self.split(line, delimiter)
        if "kernel name" in (title.strip().lower() for title in titles):
            header = _Header(titles, delimiter)
            if header.complete:
                self.header = header
                self.by_key.clear()  # IDs start again in each table

    def on_row(self, header: _Header, cells: list[str], line: str) -> None:
        if header.is_cut_short(cells, line):
            raise self.error("this row is cut short; delete it to read the launches before it")
        if header.metric is None:
            self.on_raw_row(header, cells)
            return
        key = (
            cells[header.kernel],
            *[cells[i] for i in header.key if i is not None and i < header.width],
        )
        row = hash(tuple(cells[: header.metric + 1]))
        draft = self.by_key.get(key)
        if draft is None or draft.first_row == row:
            draft = self.by_key[tuple(map(sys.intern, key))] = self.new_draft(header, cells, row)
        metric = _METRIC_INDEX.get(cells[header.metric].strip().lower())
        unit, value = cells[header.unit].strip(), cells[header.value]
        # "Memory Throughput" is a percentage in one section and bytes a second in another.
        if metric is not None and not (METRICS[metric].unit == "%" and "/s" in unit):
            self.on_value(draft, metric, unit, value)
        else:
            self.on_other_value(unit, value)

    def on_raw_row(self, header: _Header, cells: list[str]) -> None:
        units = header.units or [""] * header.width
        draft = self.new_draft(header, cells, 0)
        for column, metric in header.metric_columns:
            self.on_value(draft, metric, units[column], cells[column])
        if self.undecided and not self.hints:
            for unit, value in zip(units, cells, strict=False):
                self.on_other_value(unit, value)

    def new_draft(self, header: _Header, cells: list[str], row: int) -> _Draft:
        if len(self.drafts) == MAX_LAUNCHES:
            raise self.error(f"more than {MAX_LAUNCHES:,} launches; split the file")
        invocations = re.sub(r"\D", "", header.text(cells, "invocations") or "")
        name = sys.intern(cells[header.kernel].strip())
        if not name:
            raise self.error("this launch has no kernel name")
        grid, block = header.text(cells, "grid size"), header.text(cells, "block size")
        draft = _Draft((name, grid, block, int(invocations[:18] or 1)), [None] * len(METRICS), row)
        self.drafts.append(draft)
        return draft

    def on_value(self, draft: _Draft, metric: int, unit: str, text: str) -> None:
        text = text.strip()
        if text.lower() in _UNKNOWN_VALUES:
            return
        text = text.partition(" (")[0]  # --print-metric-instances appends a list
        scale = unit_scale(METRICS[metric], unit)
        if scale is None:
            raise self.error(f"unknown unit {unit[:40]!r} for {METRICS[metric].name}")
        values = readings(text, scale)
        if not values:
            raise self.error(f"{text[:40]!r} is not a number, in {METRICS[metric].name}")
        if len(values) == 1:
            self.settle(next(iter(values)), text)
        if self.decimal is not None:
            draft.values[metric] = values[self.decimal]
        elif values["point"] == values["comma"] or unit in _WHOLE_UNITS:
            draft.values[metric] = max(values.values())
        else:
            self.undecided.append(_Undecided(draft, metric, text, scale, self.line))

    def on_other_value(self, unit: str, text: str) -> None:
        # A value with no unit may be a list or a version, which says nothing of the locale.
        if self.decimal is None and unit and len(values := readings(text.strip())) == 1:
            self.hints.update(values)

    def settle(self, mark: DecimalMark, text: str) -> None:
        if self.decimal is None:
            self.decimal, self.decimal_line = mark, self.line
        elif self.decimal != mark:
            origin = "--decimal" if self.decimal_line is None else f"line {self.decimal_line}"
            raise self.error(f"{text!r} implies a decimal {mark}, but {origin} a {self.decimal}")

    def error(self, cause: str) -> InputError:
        return InputError(self.source, self.line, cause)

    def finish(self) -> NcuProfile:
        if not self.drafts:
            cause = "the table has no launches; the file is truncated"
            if self.header is None:
                cause = (
                    'no table of ncu metrics (with "ID" and "Kernel Name"); export with `ncu --csv`'
                )
            raise InputError(self.source, None, "\n".join([cause, *self.warnings.messages()]))
        decimal = self.decimal or (self.hints.pop() if len(self.hints) == 1 else None)
        for draft, metric, text, scale, line in self.undecided:
            if decimal is None:
                cause = f"{text!r} is ambiguous; pass `--decimal point` or `--decimal comma`"
                raise InputError(self.source, line, cause)
            draft.values[metric] = readings(text, scale)[decimal]
        if len(self.drafts) > 1 and _known(self.drafts[-1]) < _known(self.drafts[-2]):
            self.warnings.add(self.line, "the last launch lacks metrics; the file may be truncated")
        self.by_key.clear()
        launches = tuple(NcuLaunch(*draft.identity, *draft.values) for draft in self.drafts)
        return NcuProfile(launches, self.warnings.messages())


def _known(draft: _Draft) -> set[int]:
    return {metric for metric, value in enumerate(draft.values) if value is not None}
