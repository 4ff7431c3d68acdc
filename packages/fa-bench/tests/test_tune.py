import csv
import io
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from fake_gpu import NAME, open_fresh

import fa_bench
from fa_bench.measure import device
from fa_bench.tune.worker import Worker
from fa_configs import parse_kernel_name_into_config
from fa_configs.enums import DType
from fa_configs.steps import get_step
from fa_configs.tuning import TuningKey, read_tuning, write_tuning
from fa_kernels import tools
from fa_kernels.planning import dispatch, tuned

SMALL = "tune --seq-lens 128 --batch 1 --heads 1 --num-repeats 2 --csv"
LAZY = str(get_step("src_22").default_config(DType.BF16))
PORTABLE = "(BF16, 128, 64, 64, 4): async+swizzled+load_0_0_0_tiles"
BASIC = str(get_step("src_17").default_config(DType.BF16))


def forget_tuning():
    tuned.read_once.cache_clear()
    dispatch.forget_plans()


@pytest.fixture
def tune(bench, monkeypatch):
    monkeypatch.setattr(device, "has_gpu", lambda: True)

    def run(flags, kernels, quirks):
        monkeypatch.setattr(device, "open_gpu", partial(open_fresh, quirks))
        done = bench(f"{SMALL} {flags}", *(f"--kernels={name}" for name in kernels))
        rows = csv.DictReader(io.StringIO(done.out))
        return done, {row["Kernel Name"]: row["Status"] for row in rows}

    yield run
    forget_tuning()


def saved():
    return {key.causal: str(each) for key, each in read_tuning(tools.tuning_path(NAME)).items()}


def test_the_winner_is_saved_and_then_used(tune, bench):
    done, status = tune("", [PORTABLE, LAZY], {"lazy": 0.5})
    assert done.status == 0
    assert list(status.values()) == ["winner", "current", ""]
    assert saved() == {False: LAZY}
    assert [path.name for path in Path("tuning").iterdir()] == ["fake-gpu.json"]

    forget_tuning()
    timed = bench("time --seq-lens 128 --batch 1 --heads 1 --references none --json")
    assert json.loads(timed.out)["measurements"][0]["config"] == LAZY


def test_a_tie_keeps_the_current_config_and_a_dry_run_saves_nothing(tune):
    _, status = tune("--dry-run", [LAZY], {})
    assert "winner, current" in status.values()
    assert saved() == {}


def test_wrong_crashing_and_hanging_configs_are_dropped(tune):
    quirks = {"lazy": "wrong", "swizzled": "faults", "plain": "hangs"}
    done, status = tune("--timeout 3", [LAZY, PORTABLE, BASIC], quirks)
    assert status[LAZY].startswith("wrong: its error is")
    assert status[PORTABLE] == "crashed: CUDA error: an illegal memory access was encountered"
    assert status[BASIC] == "hung for 3 s"
    assert (done.status, next(iter(status.values()))) == (0, "winner, current")


def test_with_no_survivor_nothing_is_saved(tune):
    done, status = tune("", [LAZY], {"hopper": "dies"})
    assert (done.status, status[LAZY], saved()) == (1, "crashed: the process died", {})


def test_an_interrupted_search_resumes(tune, monkeypatch):
    race, raced = Worker.race, []

    def interrupt_the_second(worker, workload, *rest):
        raced.append(workload.seq_k)
        if len(raced) == 2:
            raise KeyboardInterrupt
        return race(worker, workload, *rest)

    monkeypatch.setattr(Worker, "race", interrupt_the_second)
    arguments = ("--seq-lens 128,256", [LAZY, PORTABLE], {"lazy": 0.5, "swizzled": "wrong"})
    done, _ = tune(*arguments)
    assert (done.status, saved()) == (130, {})
    done, status = tune(*arguments)
    assert "Resuming" in done.err
    assert raced == [128, 256, 256]
    assert status[PORTABLE].startswith("wrong")
    assert saved() == {False: LAZY}


def test_an_unusable_tuning_file_is_refused_first_and_left_alone(tune):
    path = tools.tuning_path(NAME)
    path.parent.mkdir()
    path.write_text("{")
    done, _ = tune("", [LAZY], {})
    assert (done.status, path.read_text()) == (2, "{")
    assert "cannot use the tuning file" in done.err


def test_pruning_needs_no_gpu(bench, no_gpu):
    expected = {
        LAZY: "model: a Hopper config needs sm_90a",
        "(BF16, 128, 16, 128, 1): async+swizzled+load_2_2_2_tiles": "model: 1 warps an SM",
        "(BF16, 128, 128, 64, 4): async+swizzled+load_0_0_0_tiles": "spills",
    }
    done = bench("tune --arch sm_86 --seq-lens 512 --json", *(f"--kernels={k}" for k in expected))
    status = {row["config"]: row["status"] for row in json.loads(done.out)}
    assert done.status == 0
    assert all(status[name].startswith(start) for name, start in expected.items()), status
    assert not Path("tuning").exists()


def test_a_space_varies_the_config_in_use_or_those_named(bench, no_gpu):
    def searched(*words):
        rows = json.loads(bench("tune --seq-lens 512 --json", *words).out)
        return {parse_kernel_name_into_config(row["config"]): row["status"] for row in rows}

    current, *others = found = searched("B_c=24,40", "stages=2,3")  # no such tile compiles
    assert found[current] == "current"
    assert set(others) == {replace(current, B_c=c, stages=s) for c in (24, 40) for s in (2, 3)}
    assert all("multiple of 16" in found[each] for each in others)
    _, varied = searched("--space", "n_warps=3 swizzled=false", "--kernels", PORTABLE)
    assert (varied.n_warps, varied.swizzled) == (3, False)


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ("Bc=32", "cannot vary 'Bc': a HopperForwardKernelConfig has B_r, B_c"),
        ("B_c=32,", "B_c must be a whole number"),
        ("B_c", "as in B_c=32,64"),
        ("B_c=32 B_c=64", "each field once"),
        (" ".join(f"f{n}=0,1" for n in range(11)), "more than 2,000"),
    ],
)
def test_a_bad_space_is_refused(bench, no_gpu, space, cause):
    done = bench(f"tune --seq-lens 512 {space}")
    assert (done.status, cause in done.err) == (2, True)


def test_list_shows_sets_steps_defaults_and_tuned_configs(bench, no_gpu):
    config = parse_kernel_name_into_config(LAZY)
    write_tuning(tools.tuning_path(NAME), {TuningKey.of(config, True): config})
    rows = json.loads(bench("list --json").out)
    assert [*dict.fromkeys(row["topic"] for row in rows)] == ["sets", "steps", "defaults", "tuned"]
    assert [*rows[-1].values()] == ["tuned", "fake-gpu", "forward, causal", LAZY]
    text = bench("list").out
    assert "80 configs" in text and max(map(len, text.splitlines())) <= 100
    assert bench("--version").out == f"fa-bench {fa_bench.__version__}\n"
