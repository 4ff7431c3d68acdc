"""The `fa-profile sass` command."""

import argparse
import dataclasses
import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from fa_profile.command import CommandError, warn
from fa_profile.loops import NoLoopError, main_loop, shortest_path
from fa_profile.names import display_names
from fa_profile.output import Column, Fit, Row, add_output_flags, check_output, emit, emit_lines
from fa_profile.sass import SassKernel, diff_histograms, histogram, read_sass
from fa_profile.source_lines import SourceLine

MAX_DIFF_INSTRUCTIONS = 20_000

_KERNEL_COLUMNS = (Column("kernel", "Kernel", fit=Fit.NAME), Column("arch", "Arch"))
_HISTOGRAM_COLUMNS = (
    *_KERNEL_COLUMNS,
    Column("opcode", "Opcode"),
    Column("count", "Count"),
    Column("predicated", "Predicated"),
    Column("share_pct", "Share %", ".1f"),
)
_LISTING_COLUMNS = (
    *_KERNEL_COLUMNS,
    *(Column(key, key.title()) for key in ("address", "predicate", "mnemonic", "operands")),
)
_SOURCE_COLUMN = Column("source", "Source")
_BY_LINE_COLUMNS = (
    Column("kernel", "Kernel", fit=Fit.NAME),
    _SOURCE_COLUMN,
    Column("count", "Count"),
    Column("opcodes", "Opcodes"),
    Column("text", "Text", fit=Fit.OPTIONAL),
)
_DIFF_COLUMNS = (
    Column("opcode", "Opcode"),
    Column("before", "Before"),
    Column("after", "After"),
    Column("change", "Change", "+d"),
)
_REGISTER_NUMBER = re.compile(r"\b(U?[RP]|B)\d+")


def add_sass_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--main-loop", action="store_true", help="only the innermost MMA loop")
    parser.add_argument(
        "--hot-path", action="store_true", help="the main loop without what it can branch around"
    )
    parser.add_argument("--listing", action="store_true", help="instructions, not their counts")
    parser.add_argument("--modifiers", action="store_true", help="tell IMAD.MOV.U32 from IMAD")
    add_output_flags(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Opcode counts, a listing, or the difference between two kernels."""
    parser.add_argument("file", metavar="FILE", help="a cubin, program or listing; - is stdin")
    parser.add_argument("other", metavar="OTHER", nargs="?", help="a second one, to compare with")
    parser.add_argument(
        "--kernel",
        action="append",
        metavar="TEXT",
        help="only kernels with TEXT in their name; give it twice to compare two",
    )
    parser.add_argument("--arch", help="only code for this architecture, such as sm_90a")
    add_sass_flags(parser)
    parser.add_argument(
        "--source",
        action="store_true",
        help="count by line of source, or with --listing show each instruction's line",
    )


def run(arguments: argparse.Namespace) -> None:
    paths = [path for path in (arguments.file, arguments.other) if path is not None]
    texts = arguments.kernel or [""]
    check_output(arguments, paths)
    if len(texts) > 2:
        raise CommandError("give --kernel once, or twice to compare two kernels")
    if len(paths) == len(texts) == 1:
        report_sass(_select(paths[0], texts[0], arguments.arch, arguments.source), arguments)
    else:
        before, after = (_select_one(paths[side], texts[side], arguments.arch) for side in (0, -1))
        report_sass_diff(before, after, arguments)


def report_sass(kernels: Sequence[SassKernel], arguments: argparse.Namespace) -> None:
    """Writes histograms or listings as the flags of `add_sass_flags` ask."""
    kernels = _narrow_all(kernels, arguments)
    names = display_names(kernel.name for kernel in kernels)
    kernels = [dataclasses.replace(kernel, name=names[kernel.name]) for kernel in kernels]
    source = getattr(arguments, "source", False)
    if source and not any(kernel.source_lines for kernel in kernels):
        raise CommandError(
            "--source needs line information: build with -lineinfo, and make a listing with "
            "`nvdisasm -gi`"
        )
    if not arguments.listing:
        make_rows = _line_rows if source else _histogram_rows
        rows = (row for kernel in kernels for row in make_rows(kernel, arguments))
        emit(_BY_LINE_COLUMNS if source else _HISTOGRAM_COLUMNS, rows, arguments)
    elif arguments.format == "table":
        emit_lines((line for kernel in kernels for line in _listing(kernel, source)), arguments)
    else:
        rows = (
            {"kernel": kernel.name, "arch": kernel.arch, **instruction._asdict()}
            | {"source": _place(kernel.source_lines.get(instruction.address))}
            for kernel in kernels
            for instruction in kernel.instructions
        )
        emit([*_LISTING_COLUMNS, *[_SOURCE_COLUMN] * source], rows, arguments)


def report_sass_diff(before: SassKernel, after: SassKernel, arguments: argparse.Namespace) -> None:
    """Writes the opcodes that changed, or with --listing a unified diff."""
    if getattr(arguments, "source", False):
        raise CommandError("--source is for one kernel at a time, not for comparing two")
    before, after = _narrow(before, arguments), _narrow(after, arguments)
    if arguments.listing:
        if arguments.format != "table":
            raise CommandError("the difference of two listings is text: drop --csv and --json")
        sides = _comparable(before), _comparable(after)
        emit_lines(difflib.unified_diff(*sides, before.name, after.name, lineterm=""), arguments)
        return
    old, new = (histogram(side.instructions, arguments.modifiers) for side in (before, after))
    counts = [(opcode, old[opcode], new[opcode]) for opcode in diff_histograms(old, new)]
    if arguments.format == "table":
        counts.append(("all", old.total(), new.total()))
    rows = ({"opcode": op, "before": a, "after": b, "change": b - a} for op, a, b in counts)
    emit(_DIFF_COLUMNS, rows, arguments)


def _select(path: str, text: str, arch: str | None, source: bool = False) -> list[SassKernel]:
    kernels = read_sass(path, text, source)
    chosen = [kernel for kernel in kernels if arch in (None, kernel.arch)]
    if not chosen:
        known = ", ".join(sorted({kernel.arch or "an unnamed architecture" for kernel in kernels}))
        raise CommandError(f"{path}: no code for {arch}; it has code for {known}")
    return chosen


def _select_one(path: str, text: str, arch: str | None) -> SassKernel:
    kernels = _select(path, text, arch)
    kernels = [kernel for kernel in kernels if kernel.name == text] or kernels
    if len(kernels) > 1:
        known = ", ".join(f"{kernel.name} ({kernel.arch})" for kernel in kernels[:10])
        raise CommandError(f"{path}: choose one kernel with --kernel and --arch, from {known}")
    return kernels[0]


def _narrow(kernel: SassKernel, arguments: argparse.Namespace) -> SassKernel:
    if arguments.hot_path:
        return dataclasses.replace(kernel, instructions=shortest_path(main_loop(kernel)))
    if arguments.main_loop:
        return dataclasses.replace(kernel, instructions=main_loop(kernel))
    return kernel


def _narrow_all(kernels: Sequence[SassKernel], arguments: argparse.Namespace) -> list[SassKernel]:
    loops, problems = [], []
    for kernel in kernels:
        try:
            loops.append(_narrow(kernel, arguments))
        except NoLoopError as error:
            problems.append(str(error))
    if not loops:
        raise NoLoopError("\n".join(problems))
    for problem in problems:
        warn(problem)
    return loops


def _histogram_rows(kernel: SassKernel, arguments: argparse.Namespace) -> Iterator[Row]:
    counts = histogram(kernel.instructions, arguments.modifiers)
    guarded = histogram((i for i in kernel.instructions if i.predicate), arguments.modifiers)
    heading = {"kernel": kernel.name, "arch": kernel.arch}
    total = counts.total()
    if arguments.format == "table":
        totals = {"count": total, "predicated": guarded.total(), "share_pct": 100}
        yield {**heading, "opcode": "all", **totals}
        heading = {"kernel": "", "arch": ""}
    for opcode, count in counts.most_common():
        figures = {"count": count, "predicated": guarded[opcode], "share_pct": 100 * count / total}
        yield {**heading, "opcode": opcode, **figures}


def _line_rows(kernel: SassKernel, arguments: argparse.Namespace) -> Iterator[Row]:
    by_line: dict[SourceLine | None, Counter[str]] = {}
    for each in kernel.instructions:
        counts = by_line.setdefault(kernel.source_lines.get(each.address), Counter())
        counts.update(histogram([each], arguments.modifiers))
    for line, counts in sorted(by_line.items(), key=lambda item: -item[1].total()):
        yield {
            "kernel": kernel.name,
            "source": _place(line),
            "count": counts.total(),
            "opcodes": ", ".join(f"{count} {opcode}" for opcode, count in counts.most_common()),
            "text": line and line.text,
        }


def _place(line: SourceLine | None) -> str | None:
    return line and str(line)


def _listing(kernel: SassKernel, source: bool) -> Iterator[str]:
    yield f"// {kernel.name} ({kernel.arch or 'unknown architecture'})"
    lines = kernel.source_lines if source else {}
    for line, run in itertools.groupby(kernel.instructions, lambda each: lines.get(each.address)):
        if line is not None:
            yield f"// {line}  {line.text}".rstrip()
        yield from map(str, run)


def _comparable(kernel: SassKernel) -> list[str]:
    """Instructions without register numbers and branch targets, which any edit shifts."""
    if len(kernel.instructions) > MAX_DIFF_INSTRUCTIONS:
        raise CommandError(
            f"{kernel.name} has over {MAX_DIFF_INSTRUCTIONS:,} instructions; "
            "compare with --main-loop, or without --listing"
        )
    lines = []
    for each in kernel.instructions:
        operands = "" if each.opcode in ("BRA", "BSSY", "CALL") else each.operands
        text = f"{each.predicate} {each.mnemonic} {operands}".strip().replace(".reuse", "")
        lines.append(_REGISTER_NUMBER.sub(r"\1", text))
    return lines
