"""Reads a Nsight Compute profile: a CSV export, or an .ncu-rep through NVIDIA's reader."""

import os
from pathlib import Path
from typing import Any, BinaryIO

from fa_profile.inputs import InputError, read_lines, source_name, starts_with
from fa_profile.launches import MAX_LAUNCHES, METRICS, Metric, NcuLaunch, NcuProfile, unit_scale
from fa_profile.locales import DecimalMark
from fa_profile.ncu_csv import parse_ncu_csv

_REPORT_MAGIC = b"NVR\0"
_PAYLOAD_SIZE_FIELD = 5  # of BlockHeader, in Nsight Compute's ProfilerReport.proto


def read_ncu_profile(path: str | Path, decimal: DecimalMark | None = None) -> NcuProfile:
    """Reads a CSV export (from stdin for "-") or an .ncu-rep. `decimal` is for an ambiguous CSV."""
    if starts_with(path, _REPORT_MAGIC):
        return _read_report(str(path))
    return parse_ncu_csv(read_lines(path), source_name(path), decimal)


def _read_report(path: str) -> NcuProfile:
    with open(path, "rb") as file:
        if not _is_whole(file):
            raise InputError(path, None, "the report is truncated or damaged")
    try:
        import ncu_report
    except ImportError:
        cause = (
            "reading an .ncu-rep needs NVIDIA's reader (`pip install ncu-report`); "
            "or export it with `ncu --import FILE --csv --page raw`"
        )
        raise InputError(path, None, cause) from None
    launches: list[NcuLaunch] = []
    for actions in ncu_report.load_report(path):
        if len(launches) + len(actions) > MAX_LAUNCHES:
            raise InputError(path, None, f"more than {MAX_LAUNCHES:,} launches")
        launches += (_launch(action, path) for action in actions)
    if not launches:
        raise InputError(path, None, "the report has no launch that this ncu-report can read")
    return NcuProfile(tuple(launches))


def _launch(action: Any, path: str) -> NcuLaunch:
    values: dict[str, Any] = {metric.field: _value(action, metric) for metric in METRICS}
    name = action.name(action.NameBase_DEMANGLED)
    if not name:
        raise InputError(path, None, "a launch has no kernel name; the report is damaged")
    return NcuLaunch(name, _dimensions(action, "grid"), _dimensions(action, "block"), **values)


def _value(action: Any, metric: Metric) -> float | None:
    for name in (metric.name, *metric.aliases):
        found = action.metric_by_name(name)
        if found is None or not isinstance(found.value(), int | float):
            continue
        scale = unit_scale(metric, found.unit())
        if scale is not None and found.value() >= 0:  # NaN fails this
            value = float(found.value() * scale)
            return int(value) if value.is_integer() else value
    return None


def _dimensions(action: Any, kind: str) -> str | None:
    axes = [action.metric_by_name(f"launch__{kind}_dim_{axis}") for axis in "xyz"]
    if any(axis is None for axis in axes):
        return None
    return str(tuple(int(axis.value()) for axis in axes))


def _is_whole(file: BinaryIO) -> bool:
    """Walks the report's blocks, since NVIDIA's reader silently skips a cut one.

    Each is a 32-bit size, a protobuf header of that size, and a payload that the header sizes.
    """
    size = os.fstat(file.fileno()).st_size
    position = len(_REPORT_MAGIC)
    while position < size:
        file.seek(position)
        header_end = position + 4 + int.from_bytes(file.read(4), "little")
        position = header_end
        while file.tell() < header_end <= size:
            field, wire_type = divmod(_read_varint(file), 8)
            value = _read_varint(file)
            if wire_type == 2:  # a nested message, of `value` bytes
                file.seek(min(file.tell() + value, size))
            elif field == _PAYLOAD_SIZE_FIELD:
                position += value
    return position == size


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        byte = int.from_bytes(file.read(1), "little")
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value
