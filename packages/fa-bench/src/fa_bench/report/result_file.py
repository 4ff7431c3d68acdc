"""The versioned JSON file that `time` and `ladder` write, and `compare` and `report` read."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fa_bench.measure.results import Measurement, Refusal, Regime, Results, Role, Sample
from fa_bench.report.tables import figures
from fa_configs.files import read_document
from fa_configs.workload import Workload
from fa_profile.inputs import InputError

FORMAT = "fa-bench-results"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 << 20
MAX_SIZE = 1 << 40  # of a batch, a length or a head count
_WRITER = "fa-bench time --save FILE"
_TIME_RANGE_MS = (1e-9, 1e9)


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
        results = Results(
            environment=_get(document, "environment", dict),
            failures=[str(each) for each in _get(document, "failures", list)],
            complete=_get(document, "complete", bool),
            refusals=[*map(_read_refusal, _get(document, "refusals", list, None) or ())],
        )
        seen = set()
        for number, record in enumerate(_get(document, "measurements", list), start=1):
            each = _read_measurement(record, number)
            if (key := (each.name, each.role is Role.CONTROL, each.workload, each.regime)) in seen:
                raise ValueError(f"measurement {number} repeats {each.name} on {each.workload}")
            seen.add(key)
            results.measurements.append(each)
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


def _read_measurement(record: Any, number: int) -> Measurement:
    try:
        samples = tuple(map(_read_sample, _get(record, "samples", list)))
        if not samples:
            raise ValueError("it has no samples")
        return Measurement(
            _get(record, "name", str),
            Role(_get(record, "role", str)),
            _read_workload(_get(record, "workload", dict)),
            Regime(_get(record, "regime", str)),
            samples,
            _get(record, "config", str, None),
            _get(record, "error", float, int, None),
            _get(record, "host_us", float, int, None),
        )
    except ValueError as error:
        raise ValueError(f"measurement {number}: {error}") from None


def _read_refusal(record: Any) -> Refusal:
    workload = _read_workload(_get(record, "workload", dict))
    return Refusal(_get(record, "name", str), workload, _get(record, "reason", str))


def _read_workload(record: dict[str, Any]) -> Workload:
    for flag in ("causal", "decode"):
        _get(record, flag, bool)
    _get(record, "logit_std", float, int)
    for key, kind in (("page_size", int), ("d_value", int), ("deterministic", bool), ("name", str)):
        _get(record, key, kind, None)
    workload = Workload.from_dict(record)
    sizes = (workload.batch, workload.heads, workload.seq_q, workload.seq_k, *workload.window)
    for size in (
        *sizes,
        workload.value_width,
        *(workload.lengths or ()),
        *(workload.query_lengths or ()),
    ):
        if type(size) is not int or abs(size) > MAX_SIZE:
            raise ValueError(f"the workload's sizes must be whole and at most 2^40, not {size!r}")
    return workload


def _read_sample(record: Any) -> Sample:
    milliseconds = _get(record, "ms", float, int)
    if not _TIME_RANGE_MS[0] <= milliseconds <= _TIME_RANGE_MS[1]:
        raise ValueError(f'"ms" must be a time above 0, not {milliseconds}')
    reasons = _get(record, "throttle_reasons", list, None)
    clock = _get(record, "sm_clock_mhz", int, float, None)
    return Sample(float(milliseconds), clock, None if reasons is None else tuple(map(str, reasons)))


def _get(record: Any, key: str, *kinds: type | None) -> Any:
    """The value, if it has one of the JSON types `kinds`. With None among them it may be absent."""
    if not isinstance(record, dict):
        raise ValueError(f'expected an object with "{key}", not {json.dumps(record)[:50]}')
    value = record.get(key)
    if value is None and None not in kinds:
        raise ValueError(f'"{key}" is missing')
    if value is not None and type(value) not in kinds:
        raise ValueError(f'"{key}" has the wrong type: {json.dumps(value)[:50]}')
    if isinstance(value, int | float) and not abs(value) < math.ldexp(1, 1000):
        raise ValueError(f'"{key}" must be a finite number')
    return value
