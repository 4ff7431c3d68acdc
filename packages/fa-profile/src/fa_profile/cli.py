"""The `fa-profile` command."""

from collections.abc import Sequence

from fa_profile import __version__, ncu_table, ptxas_table, sass_table
from fa_profile.command import Parser, run_command

_COMMANDS = {
    "ptxas": (ptxas_table.add_arguments, ptxas_table.run),
    "ncu": (ncu_table.add_ncu_arguments, ncu_table.run_ncu),
    "record": (ncu_table.add_record_arguments, ncu_table.run_record),
    "sass": (sass_table.add_arguments, sass_table.run),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="fa-profile", description="Read ptxas logs, ncu profiles and SASS.")
    parser.add_commands(__version__, _COMMANDS)
    return run_command(parser, argv)
