"""Steps that several subcommands take."""

import argparse
import os
import sys
from pathlib import Path

from fa_bench import device
from fa_bench.building import absent_gpu
from fa_bench.timing import Settings
from fa_configs.architectures import HOPPER
from fa_kernels.planning.plan import Target
from fa_profile.command import CommandError, printable


def uses_gpu(arguments: argparse.Namespace) -> bool:
    return arguments.arch is None and device.has_gpu()


def target_of(arguments: argparse.Namespace) -> Target:
    """What to compile for: --arch, else this machine's GPU, else Hopper."""
    if not uses_gpu(arguments):
        return absent_gpu(arguments.arch or HOPPER)
    with device.open_gpu() as gpu:
        return gpu.target


def settings_of(arguments: argparse.Namespace) -> Settings:
    return Settings(
        arguments.num_warmups,
        arguments.num_repeats,
        list(dict.fromkeys(arguments.regime)),
        getattr(arguments, "references", None),
        getattr(arguments, "baseline", None),
        getattr(arguments, "host_time", False),
    )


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


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)
