"""The tuning file: the winning config for each kind of call on one model of GPU."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fa_configs.config import KernelConfig
from fa_configs.enums import DType, Pass
from fa_configs.files import read_document, write_atomically
from fa_configs.parsing import parse_kernel_name_into_config

FORMAT = "fa-tuning"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class TuningKey:
    pass_: Pass
    dtype: DType
    d_head: int  # the tile width
    causal: bool

    @classmethod
    def of(cls, config: KernelConfig, causal: bool) -> "TuningKey":
        return cls(config.PASS, config.dtype, config.d_head, causal)


Tuning = dict[TuningKey, KernelConfig]


def read_tuning(path: Path) -> Tuning:
    """The file's entries; none if it does not exist. Raises `ValueError` if it is unusable."""
    try:
        return _parse(read_document(path, FORMAT, FORMAT_VERSION, "fa-bench tune", MAX_FILE_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot use the tuning file {path}: {error}. Fix or delete it") from None


def merge_tuning(path: Path, winners: Mapping[TuningKey, KernelConfig]) -> Tuning:
    """Adds `winners` to the file and returns all its entries. An unusable file is left alone."""
    merged = read_tuning(path) | dict(winners)
    write_tuning(path, merged)
    return merged


def write_tuning(path: Path, tuning: Mapping[TuningKey, KernelConfig]) -> None:
    """Replaces the file in one step, so that a reader sees all of the old or all of the new."""
    for key, config in tuning.items():
        if key != TuningKey.of(config, key.causal):
            raise ValueError(f"{config} has another pass, dtype or d_head than {key}")
        config.validate()
    rows = sorted((config, key.causal) for key, config in tuning.items())
    entries = [{"causal": causal, "config": config.short_form()} for config, causal in rows]
    document = {"format": FORMAT, "version": FORMAT_VERSION, "entries": entries}
    write_atomically(path, json.dumps(document, indent=2) + "\n")


def _parse(document: dict[str, Any]) -> Tuning:
    if not isinstance(document.get("entries"), list):
        raise ValueError('it lacks a list of "entries"')

    tuning: Tuning = {}
    for number, entry in enumerate(document["entries"], start=1):
        try:
            key, config = _parse_entry(entry)
        except ValueError as error:
            raise ValueError(f"entry {number}: {error}") from None
        if key in tuning:
            raise ValueError(f"entry {number} repeats a pass, dtype, d_head and causal")
        tuning[key] = config
    return tuning


def _parse_entry(entry: Any) -> tuple[TuningKey, KernelConfig]:
    match entry:
        case {"causal": bool(causal), "config": str(name)}:
            config = parse_kernel_name_into_config(name)
            config.validate()
            return TuningKey.of(config, causal), config
    raise ValueError('expected "causal" (true or false) and "config" (a name)')
