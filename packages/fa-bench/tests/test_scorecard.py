"""The experiments choose real workloads and contenders here. Only their times are made up."""

import json
import shlex
import statistics
from functools import partial
from types import SimpleNamespace

import pytest

from fa_bench import cli
from fa_bench.commands import eager, masks, time
from fa_bench.measure import timing
from fa_bench.measure.contenders import Contender
from fa_bench.measure.mask_suite import MOD_CALLS
from fa_bench.measure.results import Measurement, Refusal, Regime, Role, Sample
from fa_bench.measure.suites import limit_ms
from fa_bench.scorecard.experiments import EXPERIMENTS
from fa_bench.scorecard.goals import all_goals
from fa_configs import DType
from fa_configs.steps import STEPS


@pytest.fixture
def clock(monkeypatch, fake_gpu):
    """`clock.tflops(contender, workload)` sets each speed; None is a wrong kernel."""
    clock = SimpleNamespace(tflops=lambda who, _: 100 if who.role is Role.REFERENCE else 300)
    clock.refuses = lambda workload: False

    def time_workload(gpu, workload, field, settings, results, *_):
        for who, role in [*((who, who.role) for who in field), (field[0], Role.CONTROL)]:
            if (tflops := clock.tflops(who, workload)) is None:
                results.failures.append(f"{who.name} is wrong")
                continue
            samples = (Sample(workload.matmul_flop / tflops / 1e9),)
            results.measurements += [
                Measurement(who.name, role, workload, regime, samples)
                for regime in settings.regimes
            ]
        return []

    def uncompiled(selection, target):
        build = SimpleNamespace(identity=SimpleNamespace(config="some config"))
        refused = [each for each in selection if clock.refuses(each)]
        builds = {w: dict.fromkeys(selection[w], build) for w in selection if w not in refused}
        return builds, [Refusal(k.name, w, "no") for w in refused for k in selection[w]]

    def time_eagerly(theirs, gpu, workloads, rounds, results):
        field = [Contender(theirs, Role.REFERENCE, None), Contender("default", Role.KERNEL, None)]
        for workload in workloads:
            time_workload(gpu, workload, field, SimpleNamespace(regimes=[Regime.EAGER]), results)

    def time_drop_ins(gpu, workloads, rounds, results):
        for each in workloads:
            theirs = "REFERENCE_DIRECT" if each.name == "activated" else "REFERENCE_SDPA"
            time_eagerly(theirs, gpu, [each], rounds, results)

    monkeypatch.setattr(eager, "time_drop_ins", time_drop_ins)
    monkeypatch.setattr(timing, "time_workload", time_workload)
    monkeypatch.setattr(time, "build_accepted", uncompiled)
    monkeypatch.setattr(eager, "time_host", partial(time_eagerly, "REFERENCE_V2"))
    monkeypatch.setattr(
        masks,
        "time_mod_calls",
        lambda gpu, *rest: time_eagerly("REFERENCE_V2", gpu, MOD_CALLS.values(), *rest),
    )
    monkeypatch.setattr("fa_bench.measure.masks.worker_count", lambda gpu: 1)
    fake_gpu.memory_bytes = 80 << 30
    return clock


def scores(done):
    return {(row["case"], row["figure"]): row for row in json.loads(done.out)}


def test_every_experiment_is_a_command_and_has_a_goal():
    for line in EXPERIMENTS.values():
        cli.build_parser().parse_args(shlex.split(line))
    assert {goal.speedup.experiment for goal in all_goals()} == set(EXPERIMENTS)


def test_every_goal_finds_its_races(bench, clock, tmp_path):
    names = ",".join(name for name in EXPERIMENTS if name != "ladder")
    done = bench("scorecard --json --only", names)
    assert [row for row in json.loads(done.out) if row["measured"] is None] == []
    assert "the goals are set for an H100" in done.err
    assert "Harmonic" in (tmp_path / "scorecard/dense.txt").read_text()
    assert bench("scorecard --saved --json --only", names).out == done.out
    texts = [path.read_text() for path in tmp_path.glob("scorecard/*.txt")]
    table = bench("scorecard --saved").out
    assert "| Verdict" in table.splitlines()[1]
    for text in (*texts, table):
        assert max(map(len, text.splitlines())) <= 100


def test_the_best_peer_may_be_flashattention_3_as_recorded(bench, clock):
    rows = scores(bench("scorecard --only models --json --num-repeats 2"))
    assert rows["qwen_vit_d80 bf16", "vs peers"]["measured"] == pytest.approx(3 * 645 / 781)
    assert rows["all bf16", "vs peers, worst"]["measured"] == pytest.approx(3 * 110 / 377)
    fixed = rows["llama_8k bf16 forward+backward deterministic", "vs FA3"]
    assert fixed["measured"] == pytest.approx(3 * 3589 / 3528)
    assert rows["swin_49 bf16", "vs cuDNN"]["verdict"] == "met"


def test_server_steps_are_held_to_their_limit_by_the_slower_function(bench, clock):
    def tflops(who, step):
        at_limit = step.matmul_flop / limit_ms(step) / 1e9
        return (
            at_limit * (0.96 if who.name == "varlen" else 1) / (1.1 if step.page_size == 1 else 1)
        )

    clock.tflops = tflops
    rows = json.loads(bench("scorecard --only serving --json").out)[:3]
    assert [row["measured"] for row in rows] == pytest.approx([0.96, 1 / 0.96, 1.1])
    assert [row["verdict"] for row in rows] == ["missed", "missed", "met"]


def test_a_refusal_is_the_reason_that_a_goal_is_not_measured(bench, clock):
    clock.refuses = lambda workload: workload.page_size == 1
    done = bench("scorecard --only serving --json")
    assert {row["reason"] for row in json.loads(done.out)} == {None, "default is refused: no"}
    assert "7 not measured" in done.err


def test_host_time_is_at_most_a_multiple_of_pytorchs(bench, clock):
    clock.tflops = lambda who, _: 122 if who.role is Role.REFERENCE else 100
    rows = json.loads(bench("scorecard --only host --json").out)
    assert [row["measured"] for row in rows] == pytest.approx(7 * [1.22])
    assert [row["verdict"] for row in rows] == ["missed", "met", "missed", *4 * ["met"]]


def test_a_step_counts_with_its_fastest_config_but_swizzling_at_one_tile(bench, clock, monkeypatch):
    last = STEPS[-1].name
    steps = f"--version src_1,src_2,src_7,src_15,{last} --times-only"
    monkeypatch.setitem(EXPERIMENTS, "ladder", f"{EXPERIMENTS['ladder']} {steps}")
    speeds = {"src_1": 50, "src_2": 190, "src_7": 89, "src_15": 101, last: 210}

    def tflops(who, _):
        step, _, other_config = who.name.partition(" ")
        return 75 if step in ("src_1", "src_7") and other_config else speeds.get(step, 100)

    clock.tflops = tflops
    done = bench("scorecard --only ladder --json")
    rows = json.loads(done.out)
    assert [row["measured"] for row in rows] == pytest.approx([190 / 50, 0.89, 1.01, 2.1])
    assert [row["verdict"] for row in rows] == ["missed", "missed", "met", "met"]
    assert done.status == 1


def test_the_figures_of_a_sweep(bench, clock):
    ours = {512: 104, 1024: 110, 2048: 120, 4096: 130, 8192: 105, 16384: 140}

    def tflops(who, workload):
        slower = 0.97 if workload.dtype is DType.FP16 else 1
        return 100 if who.role is Role.REFERENCE else slower * ours[workload.seq_k]

    clock.tflops = tflops
    rows = scores(bench("scorecard --only dense,fp16 --json"))
    for case, figure, value, verdict in [
        ("bf16", "vs cuDNN, mean", statistics.harmonic_mean(ours.values()) / 100, "met"),
        ("bf16", "vs cuDNN at 16384", 1.4, "met"),
        ("bf16", "vs cuDNN, worst", 1.04, "missed"),
        ("bf16", "vs FA3, worst", 1.05 * 710 / 773, "missed"),
        ("fp16", "over bf16's ratio", 0.97, "missed"),
    ]:
        row = rows[f"{case} d128", figure]
        assert (row["measured"], row["verdict"]) == (pytest.approx(value), verdict)


def test_a_wrong_length_is_not_left_out_of_a_mean(bench, clock):
    clock.tflops = lambda who, workload: (
        None if (who.name, workload.seq_k, workload.causal) == ("default", 512, True) else 100
    )
    done = bench("scorecard --only training --json")
    rows = [
        scores(done)[f"bf16 d128{mask} forward+backward", "vs cuDNN, mean"]
        for mask in ("", " causal")
    ]
    assert [(row["measured"], row["verdict"]) for row in rows] == [
        (pytest.approx(1), "missed"),
        (None, "not measured"),
    ]
    assert "default is wrong" in done.err
    assert done.status == 1


def test_after_an_error_an_old_file_is_kept_but_not_scored(bench, clock, fake_gpu, tmp_path):
    assert bench("scorecard --only decode").status == 0
    before = (tmp_path / "scorecard/decode.json").read_text()
    fake_gpu.memory_bytes = 100 << 20
    done = bench("scorecard --only decode,small --json")
    assert [row["verdict"] for row in json.loads(done.out)] == ["not measured", "met", "met"]
    assert (done.status, "needs at least" in done.err) == (1, True)
    assert (tmp_path / "scorecard/decode.json").read_text() == before


def test_an_interrupt_scores_what_is_done_and_starts_no_more(bench, clock, tmp_path):
    def tflops(who, workload):
        if workload.causal and workload.seq_k == 4096:
            raise KeyboardInterrupt
        return 100 if who.role is Role.REFERENCE else 200

    clock.tflops = tflops
    done = bench("scorecard --only ragged,deterministic,decode --json")
    assert done.status == 130
    assert [row["verdict"] for row in json.loads(done.out)] == ["met", *3 * ["not measured"]]
    assert not (tmp_path / "scorecard/decode.json").exists()
    saved = json.loads(bench("scorecard --only deterministic --saved --json").out)
    assert [row["verdict"] for row in saved] == ["met", "not measured"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "need a CUDA GPU"),
        ("--only dens", "expected dense, fp16"),
        ("--saved --folder nowhere", "nowhere holds no result file"),
        ("--saved --folder .", "dense.json: the file is empty"),
        ("--saved --folder . --output dense.json", "would overwrite the input"),
        ("--folder dense.json", "because of"),
    ],
)
def test_refusals(bench, no_gpu, tmp_path, flags, message):
    (tmp_path / "dense.json").touch()
    done = bench(f"scorecard {flags}")
    assert (done.status, done.out) == (2, "")
    assert message in done.err
