"""The result file, compare and report."""

import json
import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fa_bench.measure.environment import git_commit
from fa_bench.report import result_file as module
from fa_bench.report.comparison import compare_results
from fa_bench.report.result_file import dump_results, read_results
from fa_bench.report.summary import sweeps
from fa_bench.report.tables import notes, time_table
from fa_profile.inputs import InputError

USUAL = {"REFERENCE_CUDNN": 2.0, "default": 1.0}


def verdicts(done):
    return {row["name"]: row["verdict"] for row in json.loads(done.out)}


def test_a_file_round_trips(result_file):
    path = result_file("a.json", USUAL, lengths=(512, 1024))
    assert dump_results(read_results(path)) == path.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(result_file, encoding):
    path = result_file("a.json", USUAL)
    clean = read_results(path)
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_results(path) == clean


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:400], r"line \d+: not JSON, or cut short"),
        (lambda data: b"\x89PNG\r\n\x1a\n\xff\xfe", "binary"),
        (lambda data: b"Kernel Name,d_head\n", "fa-bench time --save"),
        (lambda data: b"[]", "lacks"),
        (lambda data: b"[" * 100_000, "too deep"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "version 2"),
        (lambda data: data.replace(b'"ms": 1.0', b'"ms": 0'), "measurement 2: .*above 0"),
        (lambda data: data.replace(b'"ms": 1.0', b'"ms": NaN'), "finite"),
        (lambda data: data.replace(b'"ms": 1.0', b'"ms": "1,0"'), "wrong type"),
        (lambda data: data.replace(b'"causal"', b'"fp8_cache": 1, "causal"'), "wrong type"),
        (lambda data: data.replace(b'"control"', b'"reference"'), "repeats"),
        (lambda data: data + b" " * (1 << 20), "larger than 1 MiB"),
    ],
)
def test_a_bad_file_gets_its_name_and_the_cause(bench, result_file, monkeypatch, spoil, cause):
    monkeypatch.setattr(module, "MAX_FILE_BYTES", 1 << 20)
    good, bad = result_file("a.json", USUAL), Path("bad.json")
    bad.write_bytes(spoil(good.read_bytes()))
    for done in (bench("compare", good, bad), bench("report", bad)):
        assert done.status == 2
        assert re.search(f"bad.json.*{cause}", done.err)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.data(), SCALARS | st.lists(SCALARS, max_size=2) | st.just({}) | st.just(10**400))
def test_any_edited_value_is_refused_or_usable(result_file, data, value):
    path = result_file("a.json", USUAL)
    document = parent = json.loads(path.read_text())
    *route, last = data.draw(st.sampled_from(list(places(document))[1:]))
    for key in route:
        parent = parent[key]
    parent[last] = value
    path.write_text(json.dumps(document))
    try:
        results = read_results(path)
    except InputError:
        return
    assert time_table(results)[1] and notes(results) and sweeps(results)
    assert not any(each.is_regression for each in compare_results(results, results))


def test_the_harmonic_mean_needs_every_length(result_file):
    results = read_results(result_file("a.json", USUAL, lengths=(4096, 8192)))
    (sweep,) = sweeps(results)
    rates = [each.tflops for each in sweep.curves["default"].values()]
    assert rates[0] == pytest.approx(2 * rates[1])  # half the batch in the same time
    assert sweep.harmonic_mean("default") == pytest.approx(2 / (1 / rates[0] + 1 / rates[1]))
    sweep.curves["default"].popitem()
    assert sweep.harmonic_mean("default") is None
    assert sweep.ratio("default", "REFERENCE_CUDNN") == pytest.approx(2)


@pytest.mark.parametrize(
    ("after", "control", "flags", "verdict"),
    [
        (1.05, 1, "", "slower"),
        (0.95, 1, "", "faster"),
        (1.02, 1, "", "within noise"),
        (1.095, 1, "--threshold 10", "within noise"),
        (0.905, 1, "--threshold 10", "within noise"),
        (1.02, 1, "--threshold 1%", "slower"),
        (1.05, 1.06, "", "within noise"),
        ([0.9, 1.05, 1.2], 1, "", "within noise"),
        ([1.05, 1.05, 9.0], 1, "", "slower"),
    ],
)
def test_compare_weighs_a_change_against_the_noise(
    bench, result_file, after, control, flags, verdict
):
    files = result_file("a", USUAL), result_file("b", USUAL | {"default": after}, control=control)
    done = bench(f"compare --json {flags}", *files)
    assert verdicts(done) == {"REFERENCE_CUDNN": "within noise", "default": verdict}
    assert done.status == (verdict == "slower")


def test_a_baseline_cancels_a_slower_machine(bench, result_file):
    a = result_file("a", USUAL)
    b = result_file("b", {"REFERENCE_CUDNN": 2.2, "default": 1.1}, environment={"gpu": "H200"})
    assert bench("compare", a, b).status == 1
    done = bench("compare --baseline cudnn", a, b)
    assert done.status == 0
    assert "differ in gpu: H100 in A, H200 in B" in done.err
    assert "not in both" in bench("compare --baseline v3", a, b).err


def test_a_slower_reference_is_no_regression_but_a_wrong_kernel_is(bench, result_file):
    a = result_file("a", USUAL)
    assert bench("compare", a, result_file("b", USUAL | {"REFERENCE_CUDNN": 3.0})).status == 0
    wrong = result_file("c", {"REFERENCE_CUDNN": 2.0}, failures=["default is wrong"])
    done = bench("compare --json", a, wrong)
    assert (done.status, verdicts(done)["default"]) == (1, "only in A")


def test_compare_refuses_files_with_nothing_in_common(bench, result_file):
    done = bench("compare", result_file("a", USUAL), result_file("b", USUAL, lengths=(512,)))
    assert done.status == 2
    assert "in common" in done.err


def test_compare_refuses_a_second_file_with_none_of_our_kernels(bench, result_file):
    done = bench("compare", result_file("a", USUAL), result_file("b", {"REFERENCE_CUDNN": 2.0}))
    assert (done.status, "none of our kernels" in done.err) == (2, True)


def test_a_wheel_inside_another_repository_has_no_commit(monkeypatch, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["commit", "--allow-empty", "--no-gpg-sign", "--message=Test"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    (package := tmp_path / "__init__.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fa_kernels.__file__", str(package))
    assert git_commit() is None
    subprocess.run([*git, "add", package], check=True)
    assert git_commit().endswith("-dirty")


def test_an_input_is_never_overwritten(bench, result_file):
    path = result_file("a.json", USUAL)
    before = path.read_bytes()
    assert bench("compare", path, path, "--output", path).status == 2
    assert bench("report", path, "--output", path).status == 2
    assert path.read_bytes() == before


def test_the_report_is_self_contained_and_names_stay_text(bench, result_file):
    name = '=1+1 <script>alert("$x^$")</script>'
    times = USUAL | {name: 3.0, "src_1": 9.0, "src_2": 4.0}
    path = result_file("a.json", times, environment={"gpu": "<b>GPU</b>"})
    done = bench("report --output out/page.html", path)
    charts = [f"out/page-{kind}.png" for kind in ("ladder", "throughput", "roofline")]
    assert done.out.split() == ["out/page.html", *charts]

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("out/page.html").read_text())
    assert not {tag for tag, _ in tags} & {"script", "b", "link"}
    assert [a["src"][:15] for _, a in tags if "src" in a] == ["data:image/png;"] * 3
    assert name in texts
    assert "\"'=1+1" in bench("compare --csv", path, path).out
