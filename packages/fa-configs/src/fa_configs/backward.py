"""The configs of the backward kernels. B_c keys stay in a CTA; queries pass by, B_r at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

from fa_configs.architectures import KIB, WARP_SIZE
from fa_configs.config import MMA_TILE, KernelConfig
from fa_configs.enums import Pass
from fa_configs.hopper import PANEL_COLUMNS, WARPGROUP_THREADS
from fa_configs.model import round_up
from fa_configs.traits import DENSE, Traits

STATS_BYTES = 208  # what the preprocess kernel finds out about 16 queries
STAT_TERMS_BYTES = 256  # the same as an operand of a product

# By d_head: the only (B_r, B_c) whose products fill two warpgroups and fit their registers.
HOPPER_TILES = {64: (128, 128), 128: (64, 128), 192: (64, 64), 256: (64, 64), 512: (64, 64)}
_STEP_BYTES = 32
_FOLDED_STEP_BYTES = 128
_KEY_BLOCK_BYTES = 64
_CONTROL_BYTES = 448  # barriers and the work queue
_WIDE_CONTROL_BYTES = 576
_CONSUMER_WARPS = 8
_MAX_STAGES = 4
_ACCUMULATOR_BUDGET = 192  # registers of a portable thread


@dataclass(frozen=True)
class BackwardKernelConfig(KernelConfig):
    """What both families' backward kernels have."""

    PASS = Pass.BACKWARD

    stages: int = 2  # tiles of Q and of dO in shared memory
    deterministic: bool = False  # key blocks add to dQ in a fixed order

    def _operand_bytes(self, traits: Traits, parts: int = 1) -> int:
        """K and V, and every stage's notes and one of the `parts` of its Q and dO."""
        rows = self.B_c + self.stages * self.B_r // parts
        notes = self.stages * self._step_info_bytes()
        return self.dtype.size_bytes * rows * (self.d_head + self.d_value(traits)) + notes

    def _step_info_bytes(self) -> int:
        return _STEP_BYTES + self.B_r // MMA_TILE * STATS_BYTES

    def _broken_kernel_rules(self, traits: Traits) -> Iterator[str]:
        cached = traits.kv_cache or traits.page_rows or traits.is_decode
        if cached or traits.padded_head or traits.row_stride:
            yield "the backward pass has no KV cache, pages, splits, packing, padding or row stride"


@dataclass(frozen=True)
class HopperBackwardKernelConfig(BackwardKernelConfig):
    """How the Hopper kernel computes the backward pass."""

    FAMILY = "hopper"

    bulk_dq: bool = True  # dQ leaves through shared memory and TMA, not straight from registers
    late_clear: bool = True  # a tile's first key block starts its dQ sums, which need no clearing
    k_stages: int = 1  # tiles of K in shared memory
    fused_convert: bool = False  # a tile's last key block finishes its sums and writes dQ
    late_dq: bool = False  # a step's dQ is multiplied during the next step
    dq_kernel: bool = False  # dS goes to global memory, and a second kernel makes dQ of it
    folded_stats: bool = False  # the tensor cores subtract each query's shift and delta
    v_in_registers: bool = False  # where a native width leaves room

    @property
    def threads(self) -> int:
        """A producer warpgroup and two consumers."""
        return 3 * WARPGROUP_THREADS

    def shared_bytes(self, traits: Traits = DENSE) -> int:
        """The operands, two tiles of dS, and each consumer warp's stage for its results."""
        ds = 2 * self.dtype.size_bytes * self.B_r * self.B_c
        next_k = (self.k_stages - 1) * self.dtype.size_bytes * self.B_c * self.d_head
        results = _CONSUMER_WARPS * (2048 if self.d_head >= 256 else 4096)
        control = _WIDE_CONTROL_BYTES if self.halves > 1 else _CONTROL_BYTES
        unstaged = self._operand_bytes(traits, self.halves) + next_k + ds + control
        return round_up(unstaged, KIB) + results

    def _step_info_bytes(self) -> int:
        folded = _FOLDED_STEP_BYTES + self.B_r // MMA_TILE * STAT_TERMS_BYTES
        return folded if self.folded_stats else super()._step_info_bytes()

    def _broken_kernel_rules(self, traits: Traits) -> Iterator[str]:
        yield from super()._broken_kernel_rules(traits)
        tile = HOPPER_TILES.get(self.d_head)
        if tile is not None and (self.B_r, self.B_c) != tile:
            yield f"(B_r, B_c) must be {tile} with d_head {self.d_head}"
        if not 1 <= self.stages <= _MAX_STAGES:
            yield f"stages must be from 1 to {_MAX_STAGES}, not {self.stages}"
        if self.k_stages not in (1, 2):
            yield f"k_stages must be 1 or 2, not {self.k_stages}"
        if self.fused_convert and self.bulk_dq and self.d_head >= 256:
            yield "fused_convert with d_head 256 or 512 needs bulk_dq off"
        if (self.late_dq or self.v_in_registers) and self.d_head > 128:
            yield "late_dq and v_in_registers need d_head 64 or 128"
        if self.folded_stats and self.halves > 1:
            yield "folded_stats needs a d_head up to 256"
        if self.dq_kernel and (self.d_head not in (192, 256) or self.stages > 2):
            yield "dq_kernel needs d_head 192 or 256, and at most 2 stages"
        if self.dq_kernel and (self.bulk_dq or not (self.late_clear and self.fused_convert)):
            yield "dq_kernel needs late_clear and fused_convert on, and bulk_dq off"


@dataclass(frozen=True)
class FlashBackwardKernelConfig(BackwardKernelConfig):
    """How the portable kernel computes the backward pass."""

    FAMILY = "portable"

    n_warps: int = 8
    staggered: bool = False  # half of the warps take their jobs in another order

    @property
    def threads(self) -> int:
        return WARP_SIZE * self.n_warps

    def shared_bytes(self, traits: Traits = DENSE) -> int:
        """The operands, and a tile each of P and dS."""
        scores = 2 * self.dtype.size_bytes * self.B_c * max(self.B_r, PANEL_COLUMNS)
        return self._operand_bytes(traits) + scores + _KEY_BLOCK_BYTES

    def _broken_kernel_rules(self, traits: Traits) -> Iterator[str]:
        yield from super()._broken_kernel_rules(traits)
        if self.stages not in (1, 2):
            yield f"stages must be 1 or 2, not {self.stages}"
        if self.staggered and self.stages != 2:
            yield "staggered needs two stages"
        is_wide = self.halves > 1
        queries, keys = ((16, 32), (16, 32)) if is_wide else ((32, 64, 128), (32, 64, 128, 256))
        if self.n_warps not in (4, 8):
            yield f"n_warps must be 4 or 8, not {self.n_warps}"
        elif self.B_r not in queries or self.B_c not in keys:
            yield "B_r must be 32, 64 or 128, and B_c 32, 64, 128 or 256; with d_head 512, 16 or 32"
        elif not is_wide and self.B_r * self.B_c < self.n_warps * MMA_TILE**2:
            yield f"B_r x B_c must give each of {self.n_warps} warps a 16 x 16 square"
        elif (needed := self._accumulator_registers(traits)) > _ACCUMULATOR_BUDGET:
            yield f"accumulators must fit: {needed} registers needed, of {_ACCUMULATOR_BUDGET}"

    def _accumulator_registers(self, traits: Traits) -> int:
        """dK and dV, beside either S and dP or dQ."""
        resident = self.B_c * (self.d_head + self.d_value(traits))
        return (resident + self.B_r * max(2 * self.B_c, self.d_head)) // self.threads
