"""Command-line plumbing that fa-profile and fa-bench share."""

import argparse
import io
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

EXIT_CHECK_FAILED = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130
EXIT_CLOSED_PIPE = 141

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class CommandError(Exception):
    """A failure that the user can put right. It is reported as a message, not a traceback."""


class Parser(argparse.ArgumentParser):
    """An argument parser that takes `--seq-lens` and `--seq_lens` alike, however declared.

    A default named `after_parsing` is called with the result, for flags that depend on others.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **options})

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        arguments = super().parse_args([*map(_with_hyphens, words[:end]), *words[end:]], namespace)
        if finish := vars(arguments).pop("after_parsing", None):
            finish(arguments)
        return arguments

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        return super().add_argument(*map(_with_hyphens, names), **options)

    def add_commands(self, version: str, commands: Mapping[str, tuple[Any, Any]]) -> None:
        """Each has a function that adds its arguments and sums it up, and one that runs it."""
        self.add_argument("--version", action="version", version=f"%(prog)s {version}")
        parsers = self.add_subparsers(required=True, metavar="COMMAND")
        for name, (describe, handler) in commands.items():
            describe(parser := parsers.add_parser(name, help=describe.__doc__))
            parser.description = describe.__doc__
            parser.set_defaults(handler=handler)


def _with_hyphens(word: str) -> str:
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)


def positive_int(text: str) -> int:
    """An argparse `type`."""
    if not text.isdecimal() or not 0 < int(text) < 1 << 32:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file cannot steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def run_command(
    parser: Parser,
    argv: Sequence[str] | None = None,
    errors: tuple[type[Exception], ...] = (),
) -> int:
    """Calls the `handler` that the chosen subcommand set as a default; returns the exit status.

    `CommandError`, `OSError`, `MemoryError` and any of `errors` become one message on stderr.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for an ASCII locale
    arguments = parser.parse_args(argv)
    expected: tuple[type[Exception], ...] = (CommandError, OSError, *errors)
    try:
        status: int | None = arguments.handler(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader (`| head`) has left. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_CLOSED_PIPE
    except KeyboardInterrupt:
        note(f"{parser.prog}: interrupted")
        return EXIT_INTERRUPTED
    except MemoryError:
        cause = "out of memory; give it a smaller input, or more memory"
    except expected as error:
        cause = _describe(error)
    else:
        return status or 0
    # Only here, past the handlers, has the failed call's memory been freed.
    note(f"{parser.prog}: error: {cause}")
    return EXIT_ERROR


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
