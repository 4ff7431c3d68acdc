"""Each switch of the Hopper config, away from its default."""

from dataclasses import fields, replace

import pytest

from fa_configs import DType, HopperForwardKernelConfig
from fa_configs.enums import SoftmaxMode

BASE = HopperForwardKernelConfig(DType.BF16, d_head=64, B_r=128, B_c=64)
CHANGES = [
    {"B_r": 64, "ping_pong": False},
    {"B_r": 192},
    {"B_r": 256, "q_in_registers": False},
    {"B_c": 176},
    {"stages": 1},
    {"stages": 3},
    {"ping_pong": False},
    {"overlap_items": False},
    {"persistent": False, "overlap_items": False},
    {"q_in_registers": False},
    {"softmax": SoftmaxMode.PLAIN},
    {"softmax": SoftmaxMode.LAZY},
    {"tma_store": False},
]
# A switch that is added later is flipped by itself, until it gets a line above.
CHANGES += [
    {field.name: not field.default}
    for field in fields(BASE)
    if isinstance(field.default, bool) and not any(field.name in change for change in CHANGES)
]


@pytest.mark.parametrize("change", CHANGES, ids=lambda c: ",".join(f"{k}={c[k]}" for k in c))
def test_a_switch_keeps_the_result(fa_hopper, change):
    config = replace(BASE, **change)
    batch = 1 if fa_hopper.device == "cpu" else 40  # several work items for every block
    for seq_q, seq_k in [(450, 600), (300, 70)]:
        q, k, v = fa_hopper.qkv(seq_q, seq_k, batch=batch)
        fa_hopper.check_dense(q * 6, k, v, causal=True, config=config)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize(
    "mask", [{}, {"causal": True}, {"window_size": (70, 10)}], ids=["full", "causal", "window"]
)
def test_consumers_pass_on_the_blocks_that_they_cannot_see(fa_hopper, mask, stages):
    config = replace(BASE, B_r=192, B_c=32, stages=stages)
    batch = 1 if fa_hopper.device == "cpu" else 80  # enough to keep the tiles at full height
    for seq_q, seq_k in [(512, 512), (400, 515), (700, 130)]:
        fa_hopper.check_dense(*fa_hopper.qkv(seq_q, seq_k, batch=batch), config=config, **mask)
