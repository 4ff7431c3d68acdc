"""`fa-bench eager` on other libraries' models."""

import json
import sys
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import pytest
import transformers

from fa_bench.measure import dropin, suites


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[3] / ".nox/libraries")])
    layers = {"num_hidden_layers": 1, "intermediate_size": 16, "vocab_size": 32}
    monkeypatch.setattr(dropin, "LLAMA", layers)
    sizes = {"TEXT_TOKENS": 4, "WAN_FFN_WIDTH": 16, "BATCH_NEW_TOKENS": 2, "SHORTEST_PROMPT": 3}
    for constant, value in sizes.items():
        monkeypatch.setattr(dropin, constant, value)
    pages = transformers.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=64)
    small_cache = partialmethod(
        transformers.LlamaForCausalLM.generate_batch, continuous_batching_config=pages
    )
    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate_batch", small_cache)
    for name, workload in suites.DROP_INS.items():
        small = replace(workload, batch=2, heads=1, kv_heads=1, seq_q=20, seq_k=20)
        monkeypatch.setitem(suites.DROP_INS, name, small)


@pytest.mark.parametrize(
    ("name", "library", "rival", "launches"),
    [
        ("activated", "torch", "REFERENCE_DIRECT", 2 + (2 + 3) * 20),
        ("flux_block", "diffusers", "REFERENCE_SDPA", 2 * 10),
        ("wan_block", "diffusers", "REFERENCE_SDPA", 2 * 2 * 3),
        ("generate_batch", "psutil", "REFERENCE_SDPA", 2 * 2),
    ],
)
def test_only_our_side_runs_our_kernels(bench, fake_gpu, tiny, name, library, rival, launches):
    pytest.importorskip(library)
    done = bench(f"eager --only {name} --num-repeats 1 --json")
    names = [each["name"] for each in json.loads(done.out)["measurements"]]
    assert names == [rival, "default", rival]
    assert sum("flash_forward" in symbol for symbol in fake_gpu.launched) == launches


def test_the_table_shows_the_time_of_our_own_function(bench, fake_gpu, tiny):
    table = bench("eager --only activated --num-repeats 1").out
    assert "Direct" in table and "n/a" not in table


def test_a_wrong_model_is_not_timed(bench, fake_gpu, tiny, monkeypatch):
    outputs = iter(range(1, 100))
    case = dropin._Case(lambda: dropin._randn(8) * next(outputs), calls=1)
    monkeypatch.setitem(dropin._CASES, "flux_block", lambda _: case)
    done = bench("eager --only flux_block --num-repeats 1")
    assert (done.status, done.out) == (1, "")
    assert "default is wrong on flux_block" in done.err


def test_a_missing_library_is_named(bench, fake_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    done = bench("eager --only vit_l_training")
    assert done.status == 2 and "pip install timm" in done.err
