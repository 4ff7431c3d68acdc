"""`precompile` names every kernel that the calls it describes then launch."""

import itertools

import pytest
import torch
from recording import ARCHS, decode, empty, planned, step, symbols

import fa_kernels
from fa_configs import Workload
from fa_configs.enums import Pass
from fa_kernels.api import precompile


@ARCHS
def test_precompile_names_the_kernels_that_calls_then_use(arch, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        precompile, "compile_many", lambda sources, _: compiled.extend(sources) or []
    )
    options = {"softcap": 30.0, "sinks": torch.zeros(32), "attention_chunk": 500}
    named = fa_kernels.precompile(
        Workload.standard(4096, 64, heads=32, causal=True, pass_=Pass.BOTH),
        Workload.ragged([5, 9], 64, heads=32, window=(7, 0)),
        Workload.decoding(1, 4096),
        arch=arch,
        softcap=True,
        sinks=True,
        attention_chunk=8192,
    )
    q, offsets = empty(2, 77, 32, 64), torch.zeros(3, dtype=torch.int32)
    cache, new = empty(1, 99, 8, 128), empty(1, 1, 8, 128)
    with planned(arch) as launches:
        out = fa_kernels.flash_attn_func(q.clone().requires_grad_(), q, q, causal=True, **options)
        out.backward(q)
        ragged = (q[0], q[0], q[0], offsets, offsets, 9, 9)
        fa_kernels.flash_attn_varlen_func(*ragged, window_size=(3, 0), **options)
        for batch, length, seq_q in [(1, 8192, 1), (512, 64, 1), (1, 999, 200), (8, 999, 32)]:
            lengths = torch.zeros(batch, dtype=torch.int32)
            decode(batch, length * 2, seq_q, cache_seqlens=lengths, **options)
        appending = (empty(1, 1, 32, 128), cache, cache, new, new)
        fa_kernels.flash_attn_with_kvcache(*appending, cache_seqlens=5, **options)
    with pytest.raises(TypeError, match="no argument chunk"):
        fa_kernels.precompile(arch=arch, chunk=4)
    assert symbols(launches) <= set(named) == {source.symbol for source in compiled}


@ARCHS
def test_precompile_covers_every_step_of_a_server(arch, monkeypatch):
    monkeypatch.setattr(precompile, "compile_many", lambda *_: [])
    named = fa_kernels.precompile(Workload.step([(1, 100)]), arch=arch)
    with planned(arch) as launches:
        for shape in itertools.product([1, 64, 5000], [1, 64], [1, 3000]):
            step(*shape, causal=True)
    assert 6 == len(symbols(launches)) < len(named)
    assert symbols(launches) <= set(named)


def test_precompile_takes_dropout(monkeypatch):
    monkeypatch.setattr(precompile, "compile_many", lambda *_: [])
    training = Workload.standard(1024, 64, pass_=Pass.BOTH)
    named = fa_kernels.precompile(training, arch="sm_90a", dropout_p=0.1)
    q = empty(2, 77, training.heads, 64).requires_grad_()
    with planned() as launches:
        fa_kernels.flash_attn_func(q, q, q, dropout_p=0.5).backward(q)
    assert set() < symbols(launches) <= set(named)
