"""`fa-bench copy`."""

import argparse
import shlex

from fa_configs.files import write_atomically
from fa_configs.step_folder import PORTABLE_HOME
from fa_configs.steps import get_step
from fa_kernels.tools import CSRC
from fa_profile.command import CommandError, note, printable


def run(arguments: argparse.Namespace) -> int:
    step, folder = get_step(arguments.step), arguments.folder
    if step.folder or step.config.FAMILY != "portable":
        raise CommandError(f"only the ladder's mma.sync steps can be copied, and not {step.name}")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise CommandError(f"{folder} exists, and is not an empty folder")
    home = f"previous_kernels/{step.name}/" if step.is_previous_kernel else f"{PORTABLE_HOME}/"
    for header in sorted((CSRC / home).glob("*.cuh")):
        text, path = header.read_text(encoding="utf-8"), folder / home / header.name
        if step.is_previous_kernel:  # its files must include the copies, not the originals
            text, path = text.replace(f'#include "{home}', '#include "'), folder / header.name
        write_atomically(path, text)
        print(printable(str(path)))
    version = str(folder) if folder.is_absolute() else f"./{folder}"
    note(f"The headers that it includes are in {CSRC}")
    note(f"Edit it, then run: fa-bench check --version {shlex.quote(version)}")
    return 0
