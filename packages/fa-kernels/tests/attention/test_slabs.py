"""The backward pass of wide heads on Hopper, where a second kernel makes dQ from slabs of dS."""

import contextlib
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fa_kernels
from fa_configs import DType
from fa_configs.defaults import default_backward_config
from fa_kernels.planning import backward, dispatch, slabs
from fa_kernels.planning.backward import BackwardPlanner
from fa_kernels.planning.cuts import Work
from fa_kernels.problem.options import Options
from fa_kernels.tools import Target


@contextlib.contextmanager
def slabs_of(stacks, blocks, split_blocks):
    def choose(work, most_blocks, _):
        own = min(blocks, work.key_blocks)
        return slabs.Slabs(stacks, own, min(most_blocks, own), split_blocks)

    dispatch.forget_plans()
    with mock.patch.object(backward, "choose_slabs", choose):
        yield
    dispatch.forget_plans()


@pytest.mark.parametrize("sizes", [(3, 99, 99), (1, 2, 2), (2, 4, 2), (4, 99, 1)], ids=str)
def test_any_slabs_give_the_gradients(fa_hopper, sizes):
    fa = fa_hopper
    with slabs_of(*sizes):
        fa.check_gradients(*fa.qkv(150, 330, batch=2, d=256))
        fa.check_gradients(*fa.qkv(330, 200, d=256), causal=True)  # the first queries see no key
        fa.check_gradients(*fa.qkv(200, 520, d=256), window_size=(70, 9))


def test_tiles_of_a_pair_may_see_different_keys(fa_hopper):
    fa_hopper.check_gradients(*fa_hopper.qkv(300, d=160), causal=True, attention_chunk=64)


def test_splits_are_summed_in_one_order():
    torch.manual_seed(0)
    tensors = torch.randn(4, 1, 300, 1, 256).bfloat16()
    named = dict(zip("qkv", tensors, strict=False), d_o=tensors[3], o=tensors[3])
    sums = set()
    for seed, sm_count in enumerate((1, 3, 8)):
        with fa_kernels.emulate("sm_90a", sm_count=sm_count, seed=seed), slabs_of(1, 5, 1):
            call = named | {"lse": torch.full((1, 1, 300), 6.0)}
            results = dispatch.execute(BackwardPlanner, call, Options())
        sums.add(results["dq_sums"].numpy().tobytes())
    assert len(sums) == 1 and results["dq_sums"].numel()


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_real_slabs_give_what_the_main_kernel_alone_gives(causal):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    *tensors, d_o = torch.randn(4, 1, 13_000, 3, 256, dtype=torch.bfloat16, device="cuda")

    def gradients(config):
        leaves = [x.clone().requires_grad_() for x in tensors]
        out = fa_kernels.flash_attn_func(*leaves, causal=causal, config=config)
        return torch.autograd.grad(out, leaves, d_o)

    alone = replace(default_backward_config("sm_90a", DType.BF16, 256), dq_kernel=False)
    torch.testing.assert_close(gradients(None), gradients(alone), atol=1e-4, rtol=2**-7)


def test_slabs_cover_every_block_once_and_keep_to_their_memory():
    draw = random.Random(0).randint
    for _ in range(300):
        stacks, group, blocks, tiles = (
            draw(1, 40),
            draw(1, 8),
            draw(1, 3000),
            draw(1, 3000) >> draw(0, 9) or 1,
        )
        work = Work(stacks, group, blocks, tiles, tiles, tiles, 1, slots=132)
        sums_bytes = stacks * group * tiles * 64 * 1024
        most_blocks = draw(1, blocks) if draw(0, 1) else blocks
        chosen = slabs.choose_slabs(work, most_blocks, sums_bytes)
        assert chosen.size_bytes(work) <= max(sums_bytes, slabs.MIN_SLAB_BYTES)
        assert chosen.row_tiles >= min(most_blocks, chosen.key_blocks)
        each = list(chosen.each(work))
        assert sum(len(some) * len(run) for some, run in each) == stacks * blocks
        assert all(run.start % chosen.split_blocks == 0 for _, run in each)


@pytest.mark.parametrize("length", [32_768, 160_000])
def test_the_workspace_is_linear_in_the_length(length):
    q = torch.empty(1, length, 8, 256, dtype=torch.bfloat16, device="meta")
    tensors = dict.fromkeys(("q", "k", "v", "o", "d_o"), q)
    tensors["lse"] = torch.empty(1, 8, length, device="meta")
    plan = BackwardPlanner(Target("sm_90a", "H100", 132), tensors, Options()).plan(
        tensors, Options()
    )
    buffers = [torch.empty(b.shape, dtype=b.dtype, device="meta") for b in plan.workspace.values()]
    assert sum(buffer.nbytes for buffer in buffers) < 8.2 * q.nbytes  # dS, and fp32 dQ, dK and dV
