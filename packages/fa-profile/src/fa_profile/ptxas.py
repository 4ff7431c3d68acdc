"""Reads what `ptxas -v` reports about each kernel out of a build log."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fa_profile.inputs import InputError, Warnings, as_lines, located, read_lines, source_name

MAX_FUNCTIONS = 1_000_000


@dataclass(frozen=True, slots=True)
class PtxasRecord:
    """One function compiled for one architecture. Sizes are in bytes; None is unknown."""

    name: str
    arch: str | None = None
    used_registers: int | None = None
    stack_frame: int | None = None
    spill_stores: int | None = None
    spill_loads: int | None = None
    barriers: int | None = None
    cumulative_stack: int | None = None
    static_shared: int | None = None
    cmem0: int | None = None
    compile_time_ms: float | None = None
    notes: tuple[str, ...] = ()  # such as "(C7510) Potential Performance Loss: wgmma ..."
    ambiguous: bool = False  # parallel builds overlapped here, so some figures are unknown

    @property
    def spilled(self) -> bool | None:
        """Whether the function has a stack frame, spill stores or spill loads."""
        if self.stack_frame is None:
            return None
        return bool(self.stack_frame or self.spill_stores or self.spill_loads)

    @property
    def serialized_wgmma(self) -> bool:
        return any("wgmma" in note and "serialized" in note for note in self.notes)


@dataclass(frozen=True)
class PtxasLog:
    kernels: tuple[PtxasRecord, ...]  # entry functions, in file order
    device_functions: tuple[PtxasRecord, ...]  # not inlined; ptxas gives only their frames
    warnings: tuple[str, ...]  # what could not be tied to a kernel
    truncation: str | None  # says where, if the log stops inside a record


def read_ptxas_log(path: str | Path) -> PtxasLog:
    """Reads a build log from a file, or from stdin for "-"."""
    return parse_ptxas_log(read_lines(path), source_name(path))


def parse_ptxas_log(text: str | Iterable[str], source: str = "<log>") -> PtxasLog:
    """Reads a build log, as one string or as lines. Raises `InputError` if it lists no kernel."""
    parser = _Parser(source, Warnings(source))
    for number, line in enumerate(as_lines(text), 1):
        if "ptxas" in line or "spill" in line:
            parser.read(number, line)
    return parser.finish()


_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_MESSAGE = re.compile(r"ptxas(?:\.exe)? *(?:: )?(info|warning|error|fatal) *: *")
_ENTRY = re.compile(r"Compiling entry function '([^']+)' for '(\w+)'")
_FRAME = re.compile(
    r"\b(?P<stack_frame>\d{1,12}) bytes stack frame, (?P<spill_stores>\d{1,12}) bytes spill "
    r"stores, (?P<spill_loads>\d{1,12}) bytes spill loads"
)
_REGISTERS = re.compile(r"Used (\d{1,12}) registers")
_RESOURCE = re.compile(r", (?:used )?(\d{1,12})(?:\+(\d{1,12}))? (?:bytes )?([^,]+)")
_RESOURCE_FIELDS = {
    "barriers": "barriers",
    "cumulative stack size": "cumulative_stack",
    "smem": "static_shared",
    "cmem[0]": "cmem0",
}
_COMPILE_TIME = re.compile(r"Compile time = (\d{1,12})(?:[.,](\d{1,12}))? ms")
_NOTE_SUBJECT = re.compile(r" (?:in|for) (?:the )?function '([^']+)'")
_PROPERTIES = "Function properties for "


@lru_cache(maxsize=256)
def _frame_sizes(line: str) -> dict[str, int]:
    frame = _FRAME.search(line)
    return {} if frame is None else {key: int(size) for key, size in frame.groupdict().items()}


@lru_cache(maxsize=256)
def _resources(message: str) -> dict[str, int]:
    """The figures of a `Used` line."""
    registers = _REGISTERS.match(message)
    if registers is None:
        return {}
    return {"used_registers": int(registers[1])} | {
        _RESOURCE_FIELDS[label]: int(size) + int(extra or 0)
        for size, extra, label in _RESOURCE.findall(message)
        if label in _RESOURCE_FIELDS
    }


class _Draft(NamedTuple):
    """A record whose lines are still arriving."""

    slot: int
    line: int
    fields: dict[str, Any]


@dataclass
class _Parser:
    """A record is a `Compiling` line, a named frame, then `Used` and `Compile time` lines.

    The last two carry no name. They are only believed while a single record is open.
    """

    source: str
    warnings: Warnings
    kernels: list[PtxasRecord | None] = field(default_factory=list)
    device_functions: list[PtxasRecord] = field(default_factory=list)
    open: dict[str, list[_Draft]] = field(default_factory=dict)  # by name
    open_count: int = 0
    used_lines_due: int = 0
    times_due: int = 0
    closed: _Draft | None = None  # the last kernel, which may yet get its compile time
    frames_due: list[str] = field(default_factory=list)
    frames_seen: int = 0
    notes: dict[str, dict[str, int]] = field(default_factory=dict)  # name -> note -> line
    line: int = 0

    def read(self, number: int, line: str) -> None:
        self.line = number
        if "\x1b" in line or "\xa0" in line:  # from a terminal, or copied from a web page
            line = _COLOUR.sub("", line).replace("\xa0", " ")
        _, is_info, message = line.partition("ptxas info    : ")  # the usual spelling, found fast
        if is_info:
            self.on_message("info", message.strip())
        elif sizes := _frame_sizes(line):
            self.on_frame(sizes)
        elif prefix := _MESSAGE.search(line):
            self.on_message(prefix[1], line[prefix.end() :].strip())

    def on_message(self, level: str, message: str) -> None:
        if message.startswith("Compiling entry"):
            self.on_entry(message)
        elif message.startswith(_PROPERTIES):
            self.frames_due.append(message[len(_PROPERTIES) :])
        elif message.startswith("Used "):
            self.on_used(message)
        elif time := _COMPILE_TIME.match(message):
            self.on_compile_time(float(f"{time[1]}.{time[2] or 0}"))
        elif level != "info" or message.startswith("(C") or "Performance" in message:
            self.on_note(message)

    def on_entry(self, message: str) -> None:
        entry = _ENTRY.match(message)
        if entry is None:
            raise InputError(self.source, self.line, "this `Compiling entry` line is cut short")
        self.check_size()
        name = entry[1]
        fields = {"name": name, "arch": sys.intern(entry[2])}
        if name in self.notes:
            fields["notes"] = tuple(self.notes.pop(name))
        self.open.setdefault(name, []).append(_Draft(len(self.kernels), self.line, fields))
        self.kernels.append(None)
        self.open_count += 1
        self.used_lines_due += 1

    def on_frame(self, sizes: dict[str, Any]) -> None:
        if not self.frames_due:
            self.warnings.add(self.line, "skipped spill figures that follow no function name")
            return
        self.frames_seen += 1
        name = self.frames_due[0]
        drafts = self.open.get(name, [])
        if len(self.frames_due) > 1 or len(drafts) > 1:
            self.warnings.add(
                self.line, "parallel builds overlap, so these spill figures are ambiguous"
            )
        elif drafts:
            drafts[0].fields.update(sizes)
        else:
            self.check_size()
            self.device_functions.append(PtxasRecord(name, **sizes))
            self.settle()  # a compile time after this is the device function's
        if self.frames_seen == len(self.frames_due):
            self.frames_due.clear()
            self.frames_seen = 0

    def on_used(self, message: str) -> None:
        resources = _resources(message)
        if not resources:
            return
        self.settle()
        self.times_due += 1
        if self.used_lines_due == 0:
            self.warnings.add(self.line, "skipped a `Used` line that follows no kernel name")
            return
        self.used_lines_due -= 1
        if self.open_count > 1:
            self.warnings.add(
                self.line, "parallel builds overlap, so this `Used` line is ambiguous"
            )
            if self.used_lines_due == 0:
                self.close_all()
            return
        _, [self.closed] = self.open.popitem()
        self.open_count = 0
        self.frames_due.clear()
        self.frames_seen = 0
        self.closed.fields.update(resources)

    def on_compile_time(self, milliseconds: float) -> None:
        if self.closed is not None and self.times_due == 1:
            self.closed.fields["compile_time_ms"] = milliseconds
        self.times_due = max(self.times_due - 1, 0)
        self.settle()

    def on_note(self, message: str) -> None:
        subject = _NOTE_SUBJECT.search(message)
        if subject is None:
            self.warnings.add(self.line, f"ptxas: {message}")
        elif not message.startswith("Registers are spilled"):  # -warn-spills repeats the frame
            note = message[: subject.start()] + message[subject.end() :]
            if drafts := self.open.get(subject[1]):
                drafts[-1].fields["notes"] = (*drafts[-1].fields.get("notes", ()), note)
            else:
                self.notes.setdefault(subject[1], {})[note] = self.line

    def settle(self) -> None:
        if self.closed is not None:
            self.kernels[self.closed.slot] = PtxasRecord(**self.closed.fields)
            self.closed = None

    def close_all(self) -> None:
        for drafts in self.open.values():
            for draft in drafts:
                self.kernels[draft.slot] = PtxasRecord(
                    **draft.fields, ambiguous=self.open_count > 1
                )
        self.open.clear()
        self.open_count = 0

    def check_size(self) -> None:
        if len(self.kernels) + len(self.device_functions) >= MAX_FUNCTIONS:
            cause = f"more than {MAX_FUNCTIONS:,} functions; split the log"
            raise InputError(self.source, self.line, cause)

    def finish(self) -> PtxasLog:
        self.settle()
        truncation = None
        if self.used_lines_due:
            first = min(draft.line for drafts in self.open.values() for draft in drafts)
            cause = "a record from here on has no `Used` line; the log is truncated"
            truncation = located(self.source, first, cause)
            self.close_all()
        for name, notes in self.notes.items():
            for note, line in notes.items():
                self.warnings.add(line, f"ptxas, about {name}: {note}")
        warnings = self.warnings.messages()
        if not self.kernels:
            cause = "no `ptxas info : Compiling entry function` line; build with `-Xptxas -v`"
            raise InputError(self.source, None, "\n".join([cause, *warnings]))
        kernels = tuple(kernel for kernel in self.kernels if kernel is not None)
        return PtxasLog(kernels, tuple(self.device_functions), warnings, truncation)
