"""`fa-bench report`."""

import argparse
from pathlib import Path

from fa_bench.report.page import draw_charts, render_page
from fa_bench.report.result_file import read_results
from fa_configs.files import write_atomically
from fa_profile.command import CommandError, printable
from fa_profile.inputs import InputError
from fa_profile.output import check_output

MAX_FILES = 20


def run(arguments: argparse.Namespace) -> int:
    page, paths = arguments.output, list(dict.fromkeys(arguments.files))
    if len(paths) > MAX_FILES:
        raise CommandError(f"a report takes up to {MAX_FILES} files, not {len(paths)}")
    check_output(arguments, paths)
    runs = []
    for path, results in [(path, read_results(path)) for path in paths]:
        try:
            runs.append((path.name, results, draw_charts(results)))
        except ValueError as error:
            raise InputError(str(path), None, str(error)) from None

    files: dict[Path, str | bytes] = {page: render_page(runs)}
    for number, (_, _, charts) in enumerate(runs, start=1):
        stem = f"{page.stem}-{number}" if len(runs) > 1 else page.stem
        files |= {page.with_name(f"{stem}-{name}.png"): image for name, image in charts.items()}
    for path, content in files.items():
        write_atomically(path, content)
        print(printable(str(path)))
    return 0
