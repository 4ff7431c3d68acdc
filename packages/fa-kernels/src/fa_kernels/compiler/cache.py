"""A cache of build products that any number of processes can share without locks.

An entry is a folder, `<name>-<hash of the inputs>/<hash of its files>-<unique suffix>`. It appears
by one atomic rename and never changes, so a killed build leaves no entry, racing builds each
publish a good one, and an entry that no longer matches its name is known to be damaged.
"""

import atexit
import functools
import glob
import hashlib
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import platformdirs

_MAX_NAME_LENGTH = 200  # file systems allow 255, and the hash needs room


def cache_dir() -> Path:
    folder = os.environ.get("FA_CACHE_DIR") or platformdirs.user_cache_dir("fa-kernels")
    return Path(folder).expanduser().absolute()


def cached(name: str, inputs: Iterable[str], build: Callable[[], Mapping[str, bytes]]) -> Path:
    """A folder with the files that `build` returns, built only if these `inputs` are new."""
    key = f"{name[:_MAX_NAME_LENGTH]}-{_digest(text.encode() for text in inputs)}"
    root = cache_dir()
    if entry := _find(root / key) or _find(_private_dir() / key):
        return entry
    files = build()
    try:
        return _publish(root / key, files)
    except OSError as error:
        warnings.warn(
            f"Cannot write to the kernel cache {root} ({error.strerror}), so new kernels last only "
            "as long as this process. Set FA_CACHE_DIR to a writable folder to keep them.",
            stacklevel=1,
        )
        return _publish(_private_dir() / key, files)


def _find(slot: Path) -> Path | None:
    for name in sorted(glob.glob("*", root_dir=slot)):  # skips drafts, and what it may not read
        entry = slot / name
        try:
            files = {path.name: path.read_bytes() for path in entry.iterdir()}
        except OSError:
            continue
        if name.startswith(_checksum(files)):
            return entry
    return None


def _publish(slot: Path, files: Mapping[str, bytes]) -> Path:
    suffix = uuid.uuid4().hex[:8]
    draft = slot / f".{suffix}"
    draft.mkdir(parents=True)
    for name, content in files.items():
        (draft / name).write_bytes(content)
    return draft.rename(slot / f"{_checksum(files)}-{suffix}")


@functools.cache
def _private_dir() -> Path:
    folder = Path(tempfile.gettempdir(), f"fa-kernels-{uuid.uuid4().hex}")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _checksum(files: Mapping[str, bytes]) -> str:
    return _digest(part for name in sorted(files) for part in (name.encode(), files[name]))


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(p).digest() for p in parts)).hexdigest()[:20]
