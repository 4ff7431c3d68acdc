"""The versioned JSON file that `time` and `ladder` write, and `compare` and `report` read."""

import functools
import json
from dataclasses import asdict
from enum import EnumMeta
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from fa_bench.measure.results import Measurement, Results, Role
from fa_bench.report.tables import figures
from fa_configs.enums import DType
from fa_configs.files import read_document
from fa_configs.workload import OPTIONAL_KEYS, Workload
from fa_profile.inputs import InputError

FORMAT = "fa-bench-results"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 << 20
_WRITER = "fa-bench time --save FILE"
_OPTIONAL = {(Results, "refusals"), *((Workload, key) for key in OPTIONAL_KEYS)}
_JSON_TYPES: dict[Any, list[type]] = {float: [float, int], tuple: [list]}
_LARGEST = {int: 2**40, float: 2.0**1000}
_hints = functools.cache(get_type_hints)


def dump_results(results: Results) -> str:
    """One measurement a line, so that two files diff well."""
    head = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "complete": results.complete,
        "environment": results.environment,
        "failures": results.failures,
    }
    records = [
        _record(each) | figures(each, race)
        for race in results.races()
        for each in (*race.entries, race.control)
        if each is not None
    ]
    refusals = [vars(each) | {"workload": each.workload.to_dict()} for each in results.refusals]
    parts = [json.dumps(head, indent=2).removesuffix("\n}")]
    for key, objects in (("refusals", refusals), ("measurements", records)):
        lines = ",".join(f"\n    {json.dumps(each)}" for each in objects)
        parts.append(f'  "{key}": [{lines}\n  ]')
    return ",\n".join(parts) + "\n}\n"


def read_results(path: str | Path) -> Results:
    """Raises `InputError`, with the file, the line where there is one, and the cause."""
    try:
        document = read_document(Path(path), FORMAT, FORMAT_VERSION, _WRITER, MAX_FILE_BYTES)
        results: Results = _read(Results, document, "the file")
        seen = set()
        for number, each in enumerate(results.measurements, start=1):
            if not each.samples or not all(1e-9 <= ms <= 1e9 for ms in each.times_ms):
                raise ValueError(f'measurement {number}: it needs samples, with "ms" above 0')
            if (key := (each.name, each.role is Role.CONTROL, each.workload, each.regime)) in seen:
                raise ValueError(f"measurement {number} repeats {each.name} on {each.workload}")
            seen.add(key)
    except ValueError as error:
        raise InputError(str(path), None, str(error)) from None
    if not results.races():
        raise InputError(str(path), None, "it holds no times; was it written without a GPU?")
    return results


def _record(measurement: Measurement) -> dict[str, object]:
    return {
        "name": measurement.name,
        "role": measurement.role.value,
        "config": measurement.config,
        "workload": measurement.workload.to_dict(),
        "regime": measurement.regime.value,
        "error": measurement.error,
        "host_us": measurement.host_us,
        "samples": [asdict(sample) for sample in measurement.samples],
    }


def _read(kind: Any, value: Any, key: str) -> Any:
    """A value from JSON as the annotation `kind` has it, so the dataclasses are the schema."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:  # with None
        return None if value is None else _read(parts[0], value, key)
    if value is None:
        raise ValueError(f'"{key}" is missing')
    is_record = hasattr(kind, "__dataclass_fields__")
    stored = dict if is_record else str if isinstance(kind, EnumMeta) else origin or kind
    if type(value) not in _JSON_TYPES.get(stored, [stored]):
        raise ValueError(f'"{key}" has the wrong type: {json.dumps(value)[:50]}')
    if kind in _LARGEST and not abs(value) <= _LARGEST[kind]:
        raise ValueError(f'"{key}" must be a finite number, up to {_LARGEST[kind]:.3g}')
    if stored in (tuple, list):
        return stored(_read_item(parts[0], each, key, n) for n, each in enumerate(value, start=1))
    if not is_record:
        return DType.parse(value) if kind is DType else kind(value)
    wanted = (name for name in _hints(kind) if name in value or (kind, name) not in _OPTIONAL)
    fields = {name: _read(_hints(kind)[name], value.get(name), name) for name in wanted}
    return Workload.from_dict(value) if kind is Workload else kind(**fields)


def _read_item(kind: Any, value: Any, key: str, number: int) -> Any:
    try:
        return _read(kind, value, key)
    except ValueError as error:
        raise ValueError(f"{key.removesuffix('s')} {number}: {error}") from None
