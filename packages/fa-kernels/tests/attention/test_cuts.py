"""The backward pass with its key blocks cut into parts, by query heads and by queries."""

import contextlib
from unittest import mock

import pytest
import torch

import fa_kernels
from fa_kernels.planning import backward, cuts, dispatch


@contextlib.contextmanager
def cut_into(head_parts, query_parts, tail_stacks=0):
    def choose(work):
        return cuts.make_cut(work, head_parts, query_parts)._replace(tail_stacks=tail_stacks)

    dispatch.forget_plans()
    with mock.patch.object(backward, "choose_cut", choose):
        yield
    dispatch.forget_plans()


CUTS = pytest.mark.parametrize("parts", [(2, 1), (1, 3), (2, 2)], ids=str)


@CUTS
def test_dense(fa, parts):
    with cut_into(*parts):
        fa.check_gradients(*fa.qkv(400, 270, batch=2))
        fa.check_gradients(*fa.qkv(400, 300), causal=True)  # the first queries see no key
        fa.check_gradients(*fa.qkv(270, 700), window_size=(100, 9))  # nor are the first keys seen


@pytest.mark.parametrize("tail_stacks", [1, 3])
def test_only_a_tail_is_cut(fa, tail_stacks):
    with cut_into(2, 2, tail_stacks):
        fa.check_gradients(*fa.qkv(400, 270, batch=2))


def test_a_part_empty_last_wave_gets_a_tail():
    flux = work(24, 1, 4608, 4608)._replace(may_have_tail=True)  # 6.5 waves
    assert cuts.choose_cut(flux).tail_stacks == 2
    assert cuts.choose_cut(flux._replace(stacks=22)).parts == 1


@CUTS
def test_ragged(fa, parts):
    q, k, v = (x[0] for x in fa.qkv(600))
    offsets = fa.offsets([300, 0, 17, 260, 9]), fa.offsets([270, 20, 140, 150, 0])
    with cut_into(*parts):
        fa.check_gradients(q, k, v, *offsets, causal=True)


@pytest.mark.parametrize(("d", "d_value"), [(128, 128), (192, 128), (256, 256)])
def test_wider_heads(fa, d, d_value):
    with cut_into(2, 2):
        fa.check_gradients(*fa.qkv(200, 150, d=d, d_value=d_value), causal=True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_parts_are_summed_in_one_order(arch, deterministic):
    """Values that cancel to the last bits of fp32 show the order even after rounding."""
    torch.manual_seed(0)
    q, d_o = torch.randn(2, 1, 512, 4, 64).bfloat16()
    k, v = torch.randn(2, 1, 400, 1, 64).bfloat16()
    q[:, :, 2], d_o[:, :, 0], d_o[:, :, 2] = (
        q[:, :, 0],
        d_o[:, :, 0] * 2**20,
        d_o[:, :, 0] * -(2**20),
    )
    results = set()
    for seed, sm_count in enumerate((1, 3, 8)):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        with fa_kernels.emulate(arch, sm_count=sm_count, seed=seed), cut_into(4, 2):
            out = fa_kernels.flash_attn_func(*leaves, causal=True, deterministic=deterministic)
            gradients = torch.autograd.grad(out, leaves, d_o)[0 if deterministic else 1 :]
        results.add(b"".join(x.float().numpy().tobytes() for x in gradients))
    assert len(results) == 1


def work(stacks, group, queries, keys, causal=False):
    tiles = queries // 64
    mean = tiles // 2 + 1 if causal else tiles
    return cuts.Work(stacks, group, keys // 128, tiles, tiles, mean, 64 << 10, slots=132)


@pytest.mark.parametrize("causal", [False, True])
def test_a_full_gpu_is_not_cut(causal):
    for length in (512, 4096, 16384):
        assert cuts.choose_cut(work(128, 1, length, length, causal))[:2] == (1, 1)


@pytest.mark.parametrize(
    "shape", [(1, 8, 8192, 8192, True), (8, 4, 512, 512, True), (12, 1, 32768, 512, False)]
)
def test_too_few_key_blocks_are_cut_until_most_sms_have_work(shape):
    cut = cuts.choose_cut(uncut := work(*shape))
    assert uncut.stacks * uncut.key_blocks * cut.parts >= 120
