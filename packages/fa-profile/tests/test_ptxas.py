import contextlib
import csv
import dataclasses
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fa_configs import DType, HopperForwardKernelConfig, parse_kernel_name_into_config
from fa_configs.identity import KernelIdentity
from fa_configs.traits import Traits
from fa_profile import InputError, PtxasRecord, parse_ptxas_log, ptxas, read_ptxas_log

INFO = "ptxas info    : "
SERIALIZED = "(C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized"


def frame(name, stack=0, stores=0, loads=0, prefix=""):
    sizes = f"{stack} bytes stack frame, {stores} bytes spill stores, {loads} bytes spill loads"
    return [f"{INFO}Function properties for {name}", f"{prefix}    {sizes}"]


def entry(name, registers=32, *, stack=0, stores=0, loads=0, arch="sm_90a"):
    return [
        f"{INFO}Compiling entry function '{name}' for '{arch}'",
        *frame(name, stack, stores, loads),
        f"{INFO}Used {registers} registers",
    ]


def lines_of(record, frame_prefix=""):
    used = f"{INFO}Used {record.used_registers} registers"
    for value, text in (
        (record.barriers, "used {} barriers"),
        (record.cumulative_stack, "{} bytes cumulative stack size"),
        (record.static_shared, "{} bytes smem"),
        (record.cmem0, "{} bytes cmem[0]"),
    ):
        used += "" if value is None else ", " + text.format(value)
    sizes = (record.stack_frame, record.spill_stores, record.spill_loads)
    lines = [f"{INFO}Compiling entry function '{record.name}' for '{record.arch}'"]
    lines += [*frame(record.name, *sizes, frame_prefix), used + ", 8 bytes cmem[2]"]
    lines.append(f"{INFO}Compile time = {record.compile_time_ms:.3f} ms")
    return lines


sizes = st.integers(0, 99999)
records = st.builds(
    PtxasRecord,
    name=st.sampled_from(["_Z1av", "_Z1bPf", "plain", "k$1"]),
    arch=st.sampled_from(["sm_80", "sm_90a", "sm_120"]),
    used_registers=st.integers(1, 255),
    stack_frame=sizes,
    spill_stores=sizes,
    spill_loads=sizes,
    barriers=st.none() | st.integers(0, 16),
    cumulative_stack=st.none() | sizes,
    static_shared=st.none() | sizes,
    cmem0=st.none() | sizes,
    compile_time_ms=sizes.map(lambda microseconds: microseconds / 1000),
)


@given(
    st.lists(records, min_size=1, max_size=4),
    st.sampled_from(["", "    ", "1>", "#8 12.3 ", "2026-01-01T00:00:00Z "]),
    st.sampled_from(["", "ptxas         . "]),
    st.sampled_from(["\n", "\r\n", "\n[ 50%] Building CUDA object\n"]),
    st.sampled_from([" ", "\xa0"]),
)
def test_records_round_trip(kernels, prefix, frame_prefix, newline, space):
    lines = [prefix + line for kernel in kernels for line in lines_of(kernel, frame_prefix)]
    log = parse_ptxas_log(newline.join(lines).replace(" ", space))
    assert (list(log.kernels), log.warnings, log.truncation) == (kernels, (), None)


@given(st.lists(records, min_size=2, max_size=4), st.randoms(use_true_random=False))
def test_interleaving_makes_figures_unknown_but_never_wrong(kernels, random):
    kernels = [dataclasses.replace(k, arch=f"sm_{i}") for i, k in enumerate(kernels)]
    builds = [lines_of(kernel) for kernel in kernels]
    lines = []
    while builds := [build for build in builds if build]:
        lines.append(random.choice(builds).pop(0))
    found = {kernel.arch: kernel for kernel in parse_ptxas_log(lines).kernels}
    for kernel in kernels:
        read = found[kernel.arch]
        assert read.ambiguous == (read.used_registers is None)
        for key, value in dataclasses.asdict(kernel).items():
            assert key == "ambiguous" or getattr(read, key) in (value, None), key


FRAGMENTS = [*entry("a"), *entry("b"), f"{INFO}Compile time = 1 ms", "ptxas warning : x"]


@given(
    st.lists(
        st.builds(
            lambda line, end, text: line[:end] + text,
            st.sampled_from(FRAGMENTS),
            st.none() | st.integers(0, 70),
            st.text(max_size=3),
        )
    )
)
def test_any_text_parses_or_is_refused(lines):
    with contextlib.suppress(InputError):
        assert parse_ptxas_log(lines).kernels


def test_compile_times_of_two_builds_are_not_guessed():
    times = [f"{INFO}Compile time = {time} ms" for time in (1, 2)]
    log = parse_ptxas_log([*entry("a"), *entry("b"), *times])
    assert [kernel.compile_time_ms for kernel in log.kernels] == [None, None]


def test_real_log(fixtures):
    kernels = {k.name: k for k in read_ptxas_log(fixtures / "limits.ptxas.log").kernels}
    assert [name for name, kernel in kernels.items() if kernel.spilled] == ["_Z8spillingPfi"]
    assert kernels["_Z8spillingPfi"].used_registers == 40
    assert kernels["_Z8one_bankPfi"].static_shared == 32 * 32 * 4
    assert kernels["_Z9fma_chainPfi"].static_shared is None


def test_a_device_functions_spills_are_its_own():
    log = parse_ptxas_log([*entry("k"), *frame("helper", 8, 4, 4)])
    assert log.kernels[0].spilled is False
    assert log.device_functions == (PtxasRecord("helper", None, None, 8, 4, 4),)


def test_absent_spill_figures_are_unknown():
    lines = entry("k")
    assert parse_ptxas_log([lines[0], lines[3]]).kernels[0].spilled is None


def test_a_log_may_start_inside_a_record():
    log = parse_ptxas_log([*entry("lost", 255, stores=8)[2:], *entry("k", 40)])
    assert [(k.name, k.used_registers, k.spilled) for k in log.kernels] == [("k", 40, False)]
    assert len(log.warnings) == 2


def test_notes_find_their_kernel():
    lines = [
        f"{INFO}{SERIALIZED} in the function 'b'",
        "ptxas warning : Registers are spilled to local memory in function 'a', 8 bytes",
        f"{INFO}(C7504) Potential Performance Loss: 'setmaxnreg' ignored",
    ]
    log = parse_ptxas_log([*lines, *entry("a"), *entry("b")])
    assert [kernel.notes for kernel in log.kernels] == [(), (SERIALIZED,)]
    assert [kernel.serialized_wgmma for kernel in log.kernels] == [False, True]
    assert "line 3" in log.warnings[0] and "setmaxnreg" in log.warnings[0]


def test_too_many_functions_are_refused(monkeypatch):
    monkeypatch.setattr(ptxas, "MAX_FUNCTIONS", 2)
    with pytest.raises(InputError, match="line 9: more than 2 functions"):
        parse_ptxas_log(entry("k") * 3)


@pytest.fixture
def report(tmp_path, fa_profile):
    def run(lines, *flags):
        path = tmp_path / "build.log"
        path.write_text("\n".join(lines))
        return fa_profile("ptxas", path, *flags)

    return run


def test_csv_names_our_kernels_by_config(report):
    config = HopperForwardKernelConfig(DType.BF16, 128, 128, 128)
    symbol = KernelIdentity(config, Traits(causal=True)).symbol
    header, row = csv.reader(report(entry(symbol, 168, stack=16), "--csv").out.splitlines())
    assert ",".join(header[:7]) == (
        "kernel_config,spilled,stack_frame,spill_stores,spill_loads,used_registers,arch"
    )
    assert row[:7] == [f"{config} [causal]", "True", "16", "0", "0", "168", "sm_90a"]
    assert parse_kernel_name_into_config(row[0]) == config


@pytest.mark.skipif(not shutil.which("c++filt"), reason="needs binutils")
def test_other_kernels_are_demangled_except_in_json(report):
    assert "scale(float*)" in report(entry("_Z5scalePf")).out
    assert json.loads(report(entry("_Z5scalePf"), "--json").out)[0]["name"] == "_Z5scalePf"


@pytest.mark.parametrize(
    ("lines", "status", "message"),
    [
        (entry("k"), 0, ""),
        (entry("k", stores=4), 1, "spilled: k (sm_90a)"),
        ([*entry("k"), *frame("helper", 0, 4, 4)], 1, "spilled: helper (device function)"),
        (entry("k")[::3], 1, "spills unknown: k"),
    ],
)
def test_fail_on_spill(report, lines, status, message):
    result = report(lines, "--fail-on-spill")
    assert result.status == status and message in result.err
    assert report(lines).status == 0


def test_a_truncated_log_keeps_its_rows_and_fails(report):
    result = report([*entry("a", 40), *entry("b")[:2]], "--json")
    assert [row["used_registers"] for row in json.loads(result.out)] == [40, None]
    assert result.status == 2 and "build.log, line 5" in result.err
