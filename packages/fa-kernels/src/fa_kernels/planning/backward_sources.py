"""The sources of the small kernels that come before and after the main backward kernel."""

import functools
from dataclasses import dataclass

from fa_configs.architectures import WARP_SIZE
from fa_configs.config import MMA_TILE
from fa_configs.enums import DType
from fa_configs.traits import Traits
from fa_kernels.compiler.source import KernelSource
from fa_kernels.problem.params import BackwardParams
from fa_kernels.problem.source import problem_source

FLOAT_BYTES = 4


@dataclass(frozen=True)
class PreprocessConfig:
    dtype: DType
    d_head: int
    B_r: int
    B_c: int
    late_clear: bool
    fused_convert: bool
    folded_stats: bool


@dataclass(frozen=True)
class ConvertConfig:
    dtype: DType
    d_head: int
    dq_vector: int


@functools.cache
def sum_sinks_source() -> KernelSource:
    return problem_source(
        symbol="fa_backward_sum_sinks",
        header="kernels/backward/sinks.cuh",
        kernel="fa::backward::SumSinks",
        structs={},
        params=BackwardParams,
        threads=WARP_SIZE * WARP_SIZE,
        shared_bytes=WARP_SIZE * FLOAT_BYTES,
    )


@functools.cache
def strip_source(
    name: str, config: PreprocessConfig | ConvertConfig, traits: Traits, tiles: int
) -> KernelSource:
    """A kernel with one warp to a CTA, and shared memory for some tiles of 16 rows."""
    return problem_source(
        symbol=f"fa_backward_{name}_{config.dtype.name.lower()}_{config.d_head}",
        header=f"kernels/backward/{name}.cuh",
        kernel=f"fa::backward::{name.title()}<Config, Traits>",
        structs={"Config": config, "Traits": traits},
        params=BackwardParams,
        threads=WARP_SIZE,
        shared_bytes=tiles * MMA_TILE * config.d_head * config.dtype.size_bytes,
    )
