"""What an unfinished search has learnt so far, kept on disk so that it can resume."""

import hashlib
import json
from pathlib import Path

from fa_configs.files import read_document, write_atomically
from fa_profile.command import warn

FORMAT = "fa-bench-tune-progress"
FORMAT_VERSION = 1


class Progress:
    """Maps a description of a piece of work to its outcome: a reason, or numbers by name."""

    def __init__(self, path: Path, resume: bool = True) -> None:
        self.path = path
        self._done: dict[str, object] = {}
        if resume and path.exists():
            try:
                document = read_document(path, FORMAT, FORMAT_VERSION, "fa-bench tune", 64 << 20)
                self._done = done if isinstance(done := document.get("done"), dict) else {}
            except ValueError as error:
                warn(f"starting afresh: {path}: {error}")

    def __bool__(self) -> bool:
        return bool(self._done)

    def reason(self, work: object) -> str | None:
        found = self._done.get(_key(work))
        return found if isinstance(found, str) else None

    def numbers(self, work: object) -> dict[str, float] | None:
        found = self._done.get(_key(work))
        usable = isinstance(found, dict) and all(type(n) is float for n in found.values())
        return found if isinstance(found, dict) and usable else None

    def record(self, work: object, outcome: str | dict[str, float]) -> None:
        self._done[_key(work)] = outcome
        document = {"format": FORMAT, "version": FORMAT_VERSION, "done": self._done}
        write_atomically(self.path, json.dumps(document))

    def finish(self) -> None:
        self.path.unlink(missing_ok=True)


def _key(work: object) -> str:
    return hashlib.sha256(repr(work).encode()).hexdigest()
