"""Every switch of the backward kernels, their order of summing, and their registers."""

from dataclasses import replace

import pytest
import torch

import fa_kernels
from fa_configs import DType
from fa_configs.config import HEAD_TILES
from fa_configs.defaults import default_backward_config, default_config
from fa_configs.identity import KernelIdentity
from fa_configs.traits import Traits
from fa_kernels import reference
from fa_kernels.compiler.compile import compile_kernel
from fa_kernels.families import source_for
from fa_kernels.planning.backward import BackwardPlanner
from fa_kernels.planning.dispatch import execute
from fa_kernels.problem.options import Options
from fa_kernels.tools import Target


def default(arch, d_head, **changes):
    return replace(default_backward_config(arch, DType.BF16, d_head), **changes)


def flipped(d_head, *switches):
    config = default("sm_90a", d_head)
    return replace(config, **{name: not getattr(config, name) for name in switches})


def run_backward(q, k, v, d_o, config=None, **options):
    """The backward pass alone. Its inputs do not depend on any forward kernel."""
    o, lse = reference.attention(q, k, v, causal=True)
    tensors = {"q": q, "k": k, "v": v, "o": o.to(q.dtype), "lse": lse.float(), "d_o": d_o}
    return execute(BackwardPlanner, tensors, Options(causal=True, config=config, **options))


def check_config(fa, config):
    tensors = fa.qkv(200, 330, heads=(4, 2), d=config.d_head)
    d_o = torch.randn_like(tensors[0])
    results = run_backward(*tensors, d_o, config)
    fa.compare_gradients([results[f"d_{x}"] for x in "qkv"], tensors, [d_o], causal=True)


HOPPER_CONFIGS = [
    flipped(64, "late_clear", "late_dq"),
    flipped(128, "bulk_dq", "folded_stats"),
    flipped(192, "bulk_dq", "dq_kernel"),
    flipped(256, "bulk_dq", "late_clear", "fused_convert", "dq_kernel"),
    default("sm_90a", 128, k_stages=1, late_clear=False, fused_convert=False),
    default("sm_90a", 128, stages=1),
    default(
        "sm_90a", 128, stages=3, k_stages=1, folded_stats=False, fused_convert=False, late_dq=False
    ),
]
PORTABLE_CONFIGS = [
    *(default("sm_86", d_head) for d_head in (128, 192, 256)),
    *(default_backward_config("sm_90a", DType.BF16, d, "portable") for d in (64, 256)),
    default("sm_80", 64, B_r=64, B_c=64, n_warps=4),
]


@pytest.mark.parametrize("config", HOPPER_CONFIGS, ids=str)
def test_hopper_configs(fa_hopper, config):
    check_config(fa_hopper, config)


@pytest.mark.parametrize("config", PORTABLE_CONFIGS, ids=str)
def test_portable_configs(fa_default, config):
    check_config(fa_default, config)


@pytest.mark.parametrize(("arch", "d"), [("sm_80", 64), ("sm_90a", 64), ("sm_90a", 256)])
def test_deterministic_sums_do_not_depend_on_the_order_of_blocks(arch, d):
    torch.manual_seed(0)
    tensors = torch.randn(4, 1, 600, 1, d, dtype=torch.bfloat16)

    def distinct_sums(deterministic):
        sums = set()
        for seed, sm_count in enumerate((1, 2, 5)):
            with fa_kernels.emulate(arch, sm_count=sm_count, seed=seed):
                config = default(arch, d, dq_kernel=False) if d == 256 else None
                results = run_backward(*tensors, config, deterministic=deterministic)
            sums.add(results["dq_sums"].numpy().tobytes())
        return len(sums)

    assert distinct_sums(deterministic=True) == 1
    assert distinct_sums(deterministic=False) > 1


def test_deterministic_with_a_window_and_shared_keys(fa):
    tensors = fa.qkv(330, 600)
    fa.check_gradients(*tensors, window_size=(200, 30), deterministic=True)


def test_deterministic_finishes_even_if_offsets_decrease(fa):
    q, k, v = (x[0] for x in fa.qkv(900, heads=(1, 1)))
    offsets = fa.int32([0, 700, 100, 900, 0, 800])
    gradients = fa.gradients((q, k, v, offsets, offsets), [q], causal=True, deterministic=True)
    assert [x.shape for x in gradients] == [q.shape] * 3


@pytest.mark.parametrize(("arch", "family"), [("sm_80", "portable"), ("sm_90a", "hopper")])
def test_a_forward_config_chooses_the_family(arch, family):
    q = torch.empty(1, 20, 1, 64, dtype=torch.bfloat16, device="meta")
    tensors = dict.fromkeys(("q", "k", "v", "o", "d_o"), q)
    options = Options(config=default_config(arch, DType.BF16, 64))
    assert family == BackwardPlanner(Target("sm_90a", "H100", 132), tensors, options).config.FAMILY


def test_a_config_must_suit_the_tensors():
    tensors = torch.randn(4, 1, 20, 1, 64, dtype=torch.bfloat16)
    with fa_kernels.emulate("sm_80"):
        with pytest.raises(ValueError, match="d_head 128"):
            run_backward(*tensors, default("sm_80", 128))
        with pytest.raises(ValueError, match="needs sm_90a"):
            run_backward(*tensors, default("sm_90a", 64))


@pytest.mark.parametrize("d_head", HEAD_TILES)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_defaults_neither_spill_nor_serialize(arch, d_head):
    kernel = KernelIdentity(default(arch, d_head), Traits(causal=True))
    log = compile_kernel(source_for(kernel), arch).log
    assert " 0 bytes spill stores" in log
    assert "serialized" not in log
