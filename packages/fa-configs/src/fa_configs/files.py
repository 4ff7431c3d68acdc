"""The files that outlast a run: tuning files, results and reports."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


def read_document(path: Path, form: str, version: int, writer: str, limit: int) -> dict[str, Any]:
    """The JSON object in a file of at most `limit` bytes, which the command `writer` writes."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"the file is larger than {limit >> 20} MiB")
    if not data.strip():
        raise ValueError("the file is empty")
    try:
        document = json.loads(data)
        json.dumps(document, ensure_ascii=False).encode()  # a lone surrogate cannot be printed
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}: not JSON, or cut short ({error.msg})"
        raise ValueError(f"{cause}; `{writer}` writes such a file") from None
    except UnicodeError:
        raise ValueError("not JSON, but binary data or text that is not Unicode") from None
    except (ValueError, RecursionError):
        raise ValueError("a number is too long, or the nesting too deep") from None
    if not isinstance(document, dict) or document.get("format") != form:
        raise ValueError(f'it lacks "format": "{form}"; `{writer}` writes such a file')
    if (found := document.get("version")) != version:
        raise ValueError(f"it has version {found!r}, and this release reads {version}")
    return document


def write_atomically(path: Path, content: str | bytes) -> None:
    with open_atomically(path, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def open_atomically(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """A reader, or a run that fails or is killed, finds all of the old file or all of the new."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        with path.open(mode, **options) as file:
            yield file
        return
    path = path.resolve()  # write through a symbolic link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex}")
    try:
        with draft.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = str(path)  # the name that the user knows
        raise
    finally:
        draft.unlink(missing_ok=True)
