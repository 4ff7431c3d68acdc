"""The default configs for FP8 on Hopper. defaults.py chooses among them."""

from functools import partial

from fa_configs.config import HEAD_TILES, ConfigTable
from fa_configs.hopper import HopperForwardKernelConfig

_decode = partial(
    HopperForwardKernelConfig, B_r=64, ping_pong=False, tma_store=False, l2_hints=True
)

# FP8 queries. overlap_items gains nothing here, and takes registers.
_fp8 = partial(HopperForwardKernelConfig, overlap_items=False, draw_tickets=True, multicast=True)
FP8_QUERIES: ConfigTable = {
    ("dense", 64): partial(_fp8, B_r=256, B_c=64, stages=4, multicast=False),
    ("dense", 128): partial(_fp8, B_r=192, B_c=96, q_in_registers=False, double_q=True),
    ("dense", 192): partial(_fp8, B_r=128, B_c=64),
    ("dense", 256): partial(_fp8, B_r=128, B_c=64),
    ("decode", 64): partial(_decode, B_c=128, stages=4),
    ("decode", 128): partial(_decode, B_c=128, stages=3),
    ("decode", 192): partial(_decode, B_c=64, stages=3),
    ("decode", 256): partial(_decode, B_c=64, stages=2, overlap_items=False),
}
FP8_QUERIES |= {
    ("masked", d): partial(FP8_QUERIES["dense", d], l2_hints=True) for d in HEAD_TILES[:-1]
}
FP8_QUERIES["transposed", 256] = partial(FP8_QUERIES["dense", 256], ping_pong=False)
FP8_QUERIES["few_keys", 128] = partial(_fp8, B_r=192, B_c=64, stages=4)
FP8_QUERIES["masked", 128] = partial(FP8_QUERIES["few_keys", 128], l2_hints=True)

# 16-bit queries on an FP8 cache. The warpgroup that widens it leaves room for two consumers.
_prefill = partial(HopperForwardKernelConfig, q_in_registers=False, draw_tickets=True)
FP8_CACHE: ConfigTable = {
    ("dense", 64): partial(_prefill, B_r=128, B_c=128, stages=2, double_q=True),
    ("dense", 128): partial(_prefill, B_r=128, B_c=96, stages=2),
    ("dense", 192): partial(_prefill, B_r=128, B_c=48, stages=3),
    ("dense", 256): partial(_prefill, B_r=128, B_c=32, stages=3, overlap_items=False),
    ("decode", 64): partial(_decode, B_c=128, stages=4),
    ("decode", 128): partial(_decode, B_c=128, stages=2),
    ("decode", 192): partial(_decode, B_c=64, stages=3, q_in_registers=False),
    ("decode", 256): partial(_decode, B_c=32, stages=6, q_in_registers=False),
}
