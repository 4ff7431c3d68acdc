"""The `fa-bench` command. Building its parser imports no torch, so `--help` is quick."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fa_bench import __version__
from fa_bench.commands import flags
from fa_bench.measure.mask_suite import MASKED
from fa_bench.measure.nvml import stop_signals_as_interrupts
from fa_bench.measure.suites import DROP_INS, HOST_CALLS
from fa_bench.scorecard.experiments import EXPERIMENTS
from fa_configs.enums import DType, Pass
from fa_configs.workload import STANDARD_SEQ_LENS
from fa_profile.command import Parser, positive_int, run_command
from fa_profile.output import add_output_flags, check_writable
from fa_profile.ptxas_table import add_ptxas_flags
from fa_profile.sass_table import add_sass_flags


def _time(parser: argparse.ArgumentParser) -> None:
    """Check kernels, then race them against FlashAttention and cuDNN."""
    _add_build_flags(parser, STANDARD_SEQ_LENS)
    flags.add_suite_flags(parser)
    flags.add_timing_flags(parser)
    flags.add_reference_flags(parser)
    parser.add_argument(
        "--batch-invariant", action="store_true", help="also race ours inside batch_invariant()"
    )
    parser.add_argument("--host-time", action="store_true", help="also the host's time per call")
    flags.add_save_flag(parser)
    add_output_flags(parser)


def _eager(parser: argparse.ArgumentParser) -> None:
    """Time eager calls on the host, and whole models, against PyTorch's SDPA."""
    flags.add_only_flag(parser, [*HOST_CALLS, *DROP_INS], usual=len(HOST_CALLS))
    parser.add_argument(
        "--num-repeats", type=positive_int, default=15, help="rounds kept (default: %(default)s)"
    )
    flags.add_save_flag(parser)
    add_output_flags(parser)


def _masks(parser: argparse.ArgumentParser) -> None:
    """Race masks, biases and dropout against FlexAttention and PyTorch's SDPA."""
    flags.add_only_flag(parser, [*MASKED, "host"])
    add = parser.add_argument
    add(
        "--pass",
        dest="passes",
        type=flags.words({"forward": Pass.FORWARD, "both": Pass.BOTH}),
        default=[Pass.FORWARD, Pass.BOTH],
        help="forward, both, or the two as a list (the default)",
    )
    add("--kernels", action="append", default=[], metavar="NAME", help="more configs, for the mods")
    flags.add_timing_flags(parser)
    flags.add_reference_flags(parser, baseline=False)
    flags.add_save_flag(parser)
    add_output_flags(parser)


def _run(parser: argparse.ArgumentParser) -> None:
    """Only launch kernels: the program for ncu or a sanitizer to wrap."""
    add = parser.add_argument
    add("seq_len", type=positive_int)
    add("d_head", type=positive_int)
    add("--n-runs", type=positive_int, default=1, help="calls of each (default: %(default)s)")
    add("--ref", action="store_true", help="also PyTorch's FlashAttention-2")
    add("--ref-v3", action="store_true", help="also FlashAttention-3")
    flags.add_reference_flags(parser, baseline=False)
    flags.add_kernel_flags(parser)
    flags.add_workload_flags(parser)


def _profile(parser: argparse.ArgumentParser) -> None:
    """Profile kernels with ncu, and name what limits each."""
    flags.add_kernel_flags(parser)
    flags.add_size_flags(parser, (4096,))
    flags.add_workload_flags(parser)
    flags.add_suite_flags(parser)
    flags.add_reference_flags(parser)
    add = parser.add_argument
    add("--runs", type=positive_int, default=1, help="calls to average (default: %(default)s)")
    add("--no-sort", action="store_true", help="keep launch order")
    flags.add_file_flag(parser, "--report", "profile.ncu-rep", "also save an .ncu-rep")
    flags.add_lock_flag(parser)
    add_output_flags(parser)


def _tune(parser: argparse.ArgumentParser) -> None:
    """Search a config set, and save the winners for this GPU."""
    flags.add_kernel_flags(parser, versions=False, default="this GPU's search set")
    flags.add_size_flags(parser, (1024, 4096, 16384))
    flags.add_workload_flags(parser)
    flags.add_timing_flags(parser)
    add = parser.add_argument
    add("axes", nargs="*", default=[], metavar="FIELD=VALUES", help="the same as --space")
    add(
        "--space",
        action="append",
        default=[],
        help="such as 'B_c=32,64 stages=2,3': fields to vary in --kernels, or the config in use",
    )
    add("--max-spill-bytes", type=flags.count, default=0, help="prune above this (default: 0)")
    add("--timeout", type=positive_int, default=30, help="seconds that make a hang (default: 30)")
    add("--restart", action="store_true", help="discard an interrupted search")
    add("--dry-run", action="store_true", help="leave the tuning file as it is")
    flags.add_arch_flag(parser)
    add_output_flags(parser)


def _compare(parser: argparse.ArgumentParser) -> None:
    """Say which rows of result file B are faster or slower than in A; exit 1 on a regression."""
    add = parser.add_argument
    add("a", type=Path, metavar="A", help="the earlier result file")
    add("b", type=Path, metavar="B", help="the later one")
    add("--baseline", metavar="TEXT", help="compare times as ratios to this row's, such as cudnn")
    add(
        "--threshold",
        type=flags.percent,
        metavar="PERCENT",
        help="the least change that counts (default: 3, or 1 with --baseline)",
    )
    add_output_flags(parser)


def _report(parser: argparse.ArgumentParser) -> None:
    """Turn result files into charts and one self-contained HTML page."""
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="result files")
    about = "the page, or its folder; the charts go beside it (default: %(default)s)"
    flags.add_file_flag(parser, "--output", "report.html", about)
    parser.set_defaults(output=Path("report", "report.html"))


def _ladder(parser: argparse.ArgumentParser) -> None:
    """Check and time every step of the ladder, and show what each changes."""
    add = parser.add_argument
    add("--version", default="all", help="steps, as a list (default: all)")
    add("--kernels", action="append", default=[], metavar="NAME", help="more rivals for best")
    add("--dtype", type=flags.one(DType.parse), default=DType.FP16, help="fp16 (default) or bf16")
    add("--seq-len", type=positive_int, default=4096, help="default: %(default)s")
    add("--batch", type=positive_int, help="default: the standard workload's")
    flags.add_file_flag(parser, "--chart", "ladder.png", "draw the chart, as a PNG")
    add("--times-only", action="store_true", help="skip the emulator and the disassembler")
    flags.add_timing_flags(parser)
    flags.add_reference_flags(parser)
    flags.add_arch_flag(parser)
    flags.add_save_flag(parser)
    add_output_flags(parser)


def _scorecard(parser: argparse.ArgumentParser) -> None:
    """Measure every speed that the project aims for on an H100; exit 1 unless all are met."""
    flags.add_only_flag(parser, [*EXPERIMENTS])
    add = parser.add_argument
    add(
        "--folder",
        type=Path,
        default=Path("scorecard"),
        help="for each experiment's result file and tables (default: %(default)s)",
    )
    add("--num-repeats", type=positive_int, help="rounds kept (default: each command's own)")
    add("--saved", action="store_true", help="run nothing, and score the files in the folder")
    add_output_flags(parser)


def _check(parser: argparse.ArgumentParser) -> None:
    """Verify kernels against float64, on the GPU or else in the emulator."""
    _add_build_flags(parser, (384, 333))
    parser.add_argument(
        "--sanitizer",
        choices=("memcheck", "racecheck", "synccheck", "none"),
        default="none",
        help="run under compute-sanitizer: memcheck, racecheck or synccheck",
    )
    add_output_flags(parser)


def _ptxas(parser: argparse.ArgumentParser) -> None:
    """Registers and spills of our kernels, from the cache."""
    _add_build_flags(parser, (4096,))
    flags.add_suite_flags(parser)
    add_ptxas_flags(parser)


def _sass(parser: argparse.ArgumentParser) -> None:
    """Opcode counts or listings of our kernels, or the difference between two."""
    _add_build_flags(parser, (4096,))
    flags.add_suite_flags(parser)
    parser.add_argument("--diff", action="store_true", help="compare the two chosen kernels")
    parser.add_argument("--ptx", action="store_true", help="the PTX, in place of SASS")
    parser.add_argument("--source", action="store_true", help="a listing, with its lines of C++")
    add_sass_flags(parser)


def _trace(parser: argparse.ArgumentParser) -> None:
    """Record when each warp of a Hopper kernel waits, multiplies and exponentiates."""
    _add_build_flags(parser, (4096,))
    add = parser.add_argument
    add("--folder", type=Path, default=Path("trace"), help="for the files (default: %(default)s)")
    add("--start", type=flags.count, help="the picture's first cycle (default: in the middle)")
    add("--cycles", type=positive_int, default=12_000, help="its width (default: %(default)s)")
    add_output_flags(parser)


def _list(parser: argparse.ArgumentParser) -> None:
    """Show the config sets, the ladder's steps, the default configs and the tuned ones."""
    parser.add_argument(
        "topic", nargs="?", choices=("sets", "steps", "defaults", "tuned"), help="default: all"
    )
    flags.add_arch_flag(parser)
    add_output_flags(parser)


def _copy(parser: argparse.ArgumentParser) -> None:
    """Copy a step's source into a folder, to change it and run it as --version ./FOLDER."""
    parser.add_argument("step", metavar="STEP", help="one of src_1 to src_16")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new folder")


def _add_build_flags(parser: argparse.ArgumentParser, seq_lens: Sequence[int]) -> None:
    flags.add_kernel_flags(parser)
    flags.add_size_flags(parser, seq_lens)
    flags.add_workload_flags(parser)
    flags.add_arch_flag(parser)


_COMMANDS = (
    _time,
    _eager,
    _masks,
    _ladder,
    _scorecard,
    _tune,
    _profile,
    _run,
    _check,
    _ptxas,
    _sass,
    _trace,
    _list,
    _copy,
    _compare,
    _report,
)


def build_parser() -> Parser:
    parser = Parser(prog="fa-bench", description="Time, profile, tune and compare attention.")
    named = {each.__name__.lstrip("_"): each for each in _COMMANDS}
    parser.add_commands(__version__, {n: (named[n], partial(_dispatch, n)) for n in named})
    return parser


def _dispatch(name: str, arguments: argparse.Namespace) -> int:
    check_writable(*map(vars(arguments).get, ("output", "save", "chart", "report")))
    status: int = importlib.import_module(f"fa_bench.commands.{name}").run(arguments)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 if a check failed, 2 on an error, 130 if interrupted."""
    parser = build_parser()
    parser.set_defaults(main=main, argv=list(sys.argv[1:] if argv is None else argv))  # for reruns
    with stop_signals_as_interrupts():
        return run_command(parser, argv, errors=(ValueError, RuntimeError))
