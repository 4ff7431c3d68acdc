"""`fa-bench masks`, on small shapes in the emulator."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from fake_gpu import open_fresh

from fa_bench.measure import device, masks
from fa_bench.measure.inputs import random_inputs
from fa_bench.measure.mask_suite import MASKED
from fa_bench.measure.masked_calls import Variant
from fa_configs.enums import Pass

NAMES = ["causal_padded", "dropout_bert", "documents"]
LINE = f"masks --references none --num-repeats 1 --only {','.join(NAMES)}"


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name in (*NAMES, "learnt_bias"):
        sizes = {"batch": 2, "heads": 2, "kv_heads": 2, "seq_q": 384, "seq_k": 384, "d_head": 64}
        monkeypatch.setitem(MASKED, name, replace(MASKED[name], **sizes))


def test_each_kind_of_call_is_checked_and_timed(bench, fake_gpu, tmp_path):
    assert bench("masks --references none --num-repeats 1 --only learnt_bias").status == 0
    done = bench(f"{LINE},host --pass forward --save run.json --lock-clocks")
    assert (done.status, fake_gpu.locks) == (0, [False, True]), done.err
    assert all(name in done.out for name in (*NAMES, "new_function", "known_function"))
    assert json.loads((tmp_path / "run.json").read_text())["complete"]


def test_a_wrong_result_is_not_timed(bench, fake_gpu):
    fake_gpu.quirks["flash_forward"] = "wrong"
    done = bench(f"{LINE} --pass forward")
    assert done.status == 1
    assert done.err.count("default is wrong") == 3


def test_workers_hand_back_their_times_and_failures(bench, fake_gpu, monkeypatch):
    monkeypatch.setattr(masks, "worker_count", lambda gpu: 2)
    monkeypatch.setattr(device, "open_gpu", partial(open_fresh, {"dropout": "wrong"}))
    done = bench("masks --references none --pass forward --only dropout_bert,documents")
    assert done.status == 1
    assert "documents" in done.out
    assert done.err.count("default is wrong") == 1


@pytest.mark.parametrize("pass_", [Pass.FORWARD, Pass.BOTH])
def test_causal_dropout_passes_its_check_only_at_about_the_right_rate(pass_):
    sizes = {"batch": 1, "heads": 3, "kv_heads": 3, "seq_q": 512, "seq_k": 512}
    workload = replace(MASKED["dropout_causal"], pass_=pass_, **sizes)
    inputs = random_inputs(workload, torch.device("cpu"))
    checker = masks.DropoutChecker(inputs, 0.1)

    def passes(rate):
        variant = Variant(workload, inputs.q.device, dropout_p=rate)
        call = variant.bind(torch.nn.functional.scaled_dot_product_attention, inputs)
        return checker.check(call()).passed

    torch.manual_seed(0)
    assert all(passes(0.1) for _ in range(8))
    assert not passes(0.0)
    assert not passes(0.3)
