"""Named workloads, and the races by the host's clock."""

import json
from dataclasses import replace

import pytest

import fa_kernels
from fa_bench import read_results
from fa_bench.measure import building, dropin, eager, host_time, suites
from fa_bench.measure.results import Role
from fa_configs import Workload

STEPS = {
    "even": Workload.step(2 * [(2, 70)], heads=4, kv_heads=1, name="even"),
    "mixed": Workload.step([(1, 150), (70, 90)], heads=4, kv_heads=1, name="mixed"),
}


def test_limits_are_those_worked_out_by_hand():
    limits_us = [round(1000 * suites.limit_ms(step)) for step in suites.SERVER_STEPS.values()]
    assert limits_us == [358, 358, 179, 45, 647, 267, 441]


def test_a_step_runs_through_both_functions(bench, fake_gpu, monkeypatch):
    monkeypatch.setitem(suites.SUITES, "serving", STEPS)
    done = bench("time --suite serving --page-sizes 16 --save r.json")
    results = read_results("r.json")
    timed = {(each.workload.name, each.name) for each in results.measurements}
    assert done.status == 0
    assert timed >= {("even", "default"), ("even", "varlen"), ("mixed", "varlen")}
    assert len(timed) + len(results.refusals) == 4
    assert {each.workload for each in results.measurements} == set(STEPS.values())
    assert "Limit" in done.out


def test_a_refused_call_is_shown_with_its_reason(bench, fake_gpu, monkeypatch):
    def plan(workload, *rest, real=building.plan, **options):
        if workload.page_size == 1:
            raise ValueError("pages of 1 are too small")
        return real(workload, *rest, **options)

    monkeypatch.setitem(suites.SUITES, "serving", STEPS)
    monkeypatch.setattr(building, "plan", plan)
    done = bench("time --suite serving --only even --save serving.json")
    assert done.status == 0
    assert "Not measured: varlen on even: pages of 1 are too small" in done.out
    assert "n/a" in done.out[done.out.index("page=1,") :]
    assert "too small" in bench("time --suite serving --only even --page-sizes 1").err
    assert bench("report serving.json").status == 0


def test_models_run_forward_and_in_training(bench, fake_gpu, monkeypatch):
    small = Workload(1, 2, 1, 128, 128, 128, causal=True, name="gpt2")
    monkeypatch.setitem(suites.SUITES, "models", {"gpt2": small})
    done = bench("time --suite models --references v2")
    titles = [line for line in done.out.splitlines() if line.endswith("in microseconds:")]
    assert [title.partition(",")[0] for title in titles] == [
        *("bf16", "bf16 forward+backward", "bf16 forward+backward deterministic")
    ]
    assert done.out.count("| 1000.0 | 2000.0 |   2.000 |") == 3
    assert "it has gpt2" in bench("time --suite models --only gpt3").err


def test_every_host_call_is_checked_and_raced_on_lengths_never_seen(bench, fake_gpu, monkeypatch):
    real, key_lengths = fa_kernels.scaled_dot_product_attention, []

    def recording(q, k, v):
        key_lengths.append(k.shape[2])
        return real(q, k, v)

    monkeypatch.setattr(fa_kernels, "scaled_dot_product_attention", recording)
    monkeypatch.setattr(host_time, "CALLS_IN_A_TURN", 2)
    for name, workload in suites.HOST_CALLS.items():
        monkeypatch.setitem(suites.HOST_CALLS, name, replace(workload, heads=1, kv_heads=1))
    done = bench("eager --num-repeats 1 --save r.json")
    assert done.status == 0, done.err
    assert [race.workload.name for race in read_results("r.json").races()] == [*suites.HOST_CALLS]
    assert bench("eager --num-repeats 1 --only new_length").status == 0
    new = [length for length in key_lengths if length != 128]
    assert len(new) == len(set(new)) == 8


def test_sides_take_turns_on_an_idle_gpu(fake_gpu):
    log = []
    fake_gpu.synchronize = lambda: log.append("|")
    sides = [
        eager.Side(name, role, fake_gpu.profiled, lambda name=name: lambda: log.append(name))
        for name, role in (("a", Role.REFERENCE), ("b", Role.KERNEL))
    ]
    found = eager.race_eagerly(fake_gpu, suites.HOST_CALLS["autocast"], sides, rounds=30, calls=3)
    _, *warm_up, rest = "".join(log).split("|", 3)
    assert warm_up == ["aaa", "bbb"]
    turns = rest.split("|")
    rounds = {tuple(turns[at : at + 3]) for at in range(0, len(turns), 3)}
    assert {tuple(sorted(each)) for each in rounds} == {("aaa", "aaa", "bbb")}
    assert len(rounds) > 1
    assert [len(each.samples) for each in found] == [30, 30, 30]


def test_a_wrong_eager_call_is_not_timed(bench, fake_gpu):
    fake_gpu.quirks = {"hopper": "wrong"}
    done = bench("eager --only same_shapes")
    assert (done.status, done.out) == (1, "")
    assert "default is wrong on same_shapes" in done.err


@pytest.mark.parametrize("name", ["generate", "bert"])
def test_whole_models_run_on_both_attentions(bench, fake_gpu, monkeypatch, name):
    tiny = {"num_hidden_layers": 1, "intermediate_size": 16, "vocab_size": 32}
    for constant, value in {"LLAMA": tiny, "BERT": tiny, "NEW_TOKENS": 3}.items():
        monkeypatch.setattr(dropin, constant, value)
    workload = replace(suites.DROP_INS[name], heads=1, kv_heads=1, seq_q=20, seq_k=20)
    monkeypatch.setitem(suites.DROP_INS, name, workload)
    done = bench(f"eager --only {name} --num-repeats 1 --json")
    names = [each["name"] for each in json.loads(done.out)["measurements"]]
    assert names == ["REFERENCE_SDPA", "default", "REFERENCE_SDPA"]
    forwards = sum("flash_forward" in symbol for symbol in fake_gpu.launched)
    assert forwards == (2 * 3 + 1 if name == "generate" else 2 * 10)  # two rounds, and its check
