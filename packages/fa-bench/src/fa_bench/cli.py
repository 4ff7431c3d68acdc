"""The `fa-bench` command. Building its parser imports no torch, so `--help` is quick."""

import argparse
import importlib
from collections.abc import Sequence
from functools import partial

from fa_bench import flags
from fa_bench.nvml import stop_signals_as_interrupts
from fa_configs.workload import STANDARD_SEQ_LENS
from fa_profile.command import Parser, run_command
from fa_profile.output import add_output_flags


def _time(parser: argparse.ArgumentParser) -> None:
    """Check kernels, then race them against FlashAttention and cuDNN."""
    flags.add_kernel_flags(parser)
    flags.add_size_flags(parser, STANDARD_SEQ_LENS)
    flags.add_workload_flags(parser)
    flags.add_timing_flags(parser)
    flags.add_reference_flags(parser)
    parser.add_argument("--host-time", action="store_true", help="also the host's time per call")
    flags.add_arch_flag(parser)
    flags.add_save_flag(parser)
    add_output_flags(parser)


_COMMANDS = (_time,)


def build_parser() -> Parser:
    parser = Parser(prog="fa-bench", description="Time, profile, tune and compare attention.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add_arguments in _COMMANDS:
        name, summary = add_arguments.__name__.lstrip("_"), add_arguments.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        add_arguments(command)
        command.set_defaults(handler=partial(_dispatch, name))
    return parser


def _dispatch(name: str, arguments: argparse.Namespace) -> int:
    status: int = importlib.import_module(f"fa_bench.commands.{name}").run(arguments)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 if a check failed, 2 on an error, 130 if interrupted."""
    with stop_signals_as_interrupts():
        return run_command(build_parser(), argv, errors=(ValueError, RuntimeError))
