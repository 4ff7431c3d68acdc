"""Finds the headers that a source includes, so that editing one invalidates only its users."""

import re
from collections.abc import Sequence
from pathlib import Path

CSRC = Path(__file__).resolve().parents[1] / "csrc"
INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


def included_headers(text: str, include_dirs: Sequence[Path]) -> dict[Path, str]:
    """Every header that `text` reaches by quoted includes, and its text, in order of first use.

    A header that is missing is left for the compiler to report.
    """
    headers: dict[Path, str] = {}

    def visit(text: str, folders: Sequence[Path]) -> None:
        for name in INCLUDE.findall(text):
            path = next((p.resolve() for f in folders if (p := f / name).is_file()), None)
            if path is not None and path not in headers:
                headers[path] = path.read_text(encoding="utf-8")
                visit(headers[path], [path.parent, *include_dirs])

    visit(text, include_dirs)
    return headers
