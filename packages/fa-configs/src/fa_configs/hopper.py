"""The config of the Hopper forward kernel (TMA, `wgmma`, warp specialisation)."""

from collections.abc import Iterator
from dataclasses import dataclass

from fa_configs.architectures import ARCHITECTURES, HOPPER
from fa_configs.config import HALF_WIDTH, PANEL_BYTES, KernelConfig
from fa_configs.enums import DType, Pass, SoftmaxMode
from fa_configs.model import round_up
from fa_configs.traits import DENSE, Traits

WARPGROUP_THREADS = 128
WARPGROUP_ROWS = 64
PANEL_COLUMNS = 64  # of a 16-bit type
CONTROL_BYTES = 1024  # barriers and the work queue
FACTOR_BYTES = 1024  # what a wide head's leader sends with each block's weights
MAX_STAGES = 8
# By B_r: the registers that a consumer thread can spend on fragments.
LATENT_Q_COLUMNS = 384  # how much of a latent query q_in_registers holds
FRAGMENT_REGISTER_BUDGET = {64: 240, 128: 208, 192: 136, 256: 88}
FP8_CACHE_REGISTER_BUDGET = {64: 224, 128: 184}  # beside the warpgroup that widens the cache
WIDENED_STAGES = 2
SUM_COLUMNS = 8  # FP8's P V has so many more, which add up the weights
FP8_SLICE = 32  # the reduction depth of one FP8 instruction


@dataclass(frozen=True)
class HopperForwardKernelConfig(KernelConfig):
    """How the Hopper kernel computes the forward pass."""

    FAMILY = "hopper"
    PASS = Pass.FORWARD

    stages: int = 2  # tiles in each of the K and V rings
    ping_pong: bool = True  # consumers take turns on the tensor cores
    persistent: bool = True  # one CTA per SM takes many work items
    overlap_items: bool = True  # an item's first QK goes out with the last PV of the one before
    q_in_registers: bool = True
    softmax: SoftmaxMode = SoftmaxMode.SPECULATIVE
    tma_store: bool = True  # O leaves through shared memory and TMA
    double_q: bool = False  # a second Q buffer, so the next tile of queries loads early
    draw_tickets: bool = False  # dynamic scheduling: a free CTA takes a ticket from a counter
    l2_hints: bool = False  # rows that only one tile touches leave L2 first
    multicast: bool = False  # two CTAs that walk the same keys share one read of them
    prefetch_blocks: int = 0  # how far ahead of its load a block of keys is fetched into L2

    @property
    def threads(self) -> int:
        """A producer warpgroup, and a consumer warpgroup for each 64 rows and each half."""
        return WARPGROUP_THREADS * (1 + self.halves * self.B_r // WARPGROUP_ROWS)

    def threads_for(self, traits: Traits) -> int:
        """One more warpgroup widens an FP8 cache."""
        return self.threads + WARPGROUP_THREADS * traits.fp8_cache

    def shared_bytes(self, traits: Traits = DENSE) -> int:
        """Q, the K and V rings, and staging for as large a part of O as fits."""
        if self.halves > 1:
            return self._wide_shared_bytes()
        d_value = self.d_value(traits)
        unstaged = self._queries_bytes() + self._rings_bytes(traits) + CONTROL_BYTES
        if self.dtype is DType.FP8:  # O is staged where its sums were
            borrowed = self._queries_bytes() if self._sums_borrow_q(traits) else 0
            return unstaged + self._sums_bytes(traits) - borrowed
        if not self.tma_store:
            return unstaged
        room = ARCHITECTURES[HOPPER].max_shared_bytes - unstaged
        parts = (part for part in range(d_value, 0, -PANEL_COLUMNS) if d_value % part == 0)
        stages = [self.dtype.size_bytes * self.B_r * columns for columns in parts]
        return unstaged + next((stage for stage in stages if stage <= room), stages[-1])

    def _wide_shared_bytes(self) -> int:
        """A stage is half a tile of K and of V, which with a latent cache make one of K."""
        tiles = (self.B_r + self.stages * self.B_c) * self.d_head
        staging = self.halves * self.B_r * PANEL_COLUMNS if self.tma_store else 0
        elements = tiles + self.B_r * round_up(self.B_c, PANEL_COLUMNS) + staging
        return self.dtype.size_bytes * elements + FACTOR_BYTES + CONTROL_BYTES

    def fragment_registers(self, traits: Traits = DENSE) -> int:
        """Registers of a consumer thread that hold O, the scores, the probabilities and Q."""
        width = traits.width or self.d_head
        if self.is_latent and self.q_in_registers:  # the leader's
            out = 2 * HALF_WIDTH - LATENT_Q_COLUMNS
            return (out + self.B_c) // 2 + (self.B_c + LATENT_Q_COLUMNS) // 4
        out = min(traits.d_value or width, HALF_WIDTH)
        sums = out + SUM_COLUMNS * (self.dtype is DType.FP8) + self.B_c
        operands = self.B_c + width * self.q_in_registers
        return sums // 2 + operands * self.dtype.size_bytes // 8

    def _queries_bytes(self) -> int:
        return (2 if self.double_q else 1) * self.B_r * _row_bytes(self.dtype, self.d_head)

    def _rings_bytes(self, traits: Traits) -> int:
        """K and V as they arrive and, where wgmma cannot take that, in the form that it can."""
        d_value, stored = self.d_value(traits), DType.FP8 if traits.fp8_cache else self.dtype
        rows = self.stages * self.B_c
        arriving = rows * (_row_bytes(stored, self.d_head) + _row_bytes(stored, d_value))
        if self.dtype is DType.FP8:
            spared = rows * _row_bytes(stored, d_value) * traits.transposed_v
            return arriving - spared + round_up(rows * (d_value + SUM_COLUMNS), 1024)
        widened = WIDENED_STAGES * self.B_c * (self.d_head + d_value) * self.dtype.size_bytes
        return arriving + widened * traits.fp8_cache

    def _sums_bytes(self, traits: Traits) -> int:
        """FP8 keeps O in fp32 in shared memory, with each row's reference and weight."""
        return 4 * self.B_r * (self.d_value(traits) + 2)

    def _sums_borrow_q(self, traits: Traits) -> bool:
        parts = self._queries_bytes(), self._rings_bytes(traits), self._sums_bytes(traits)
        return sum(parts) + CONTROL_BYTES > ARCHITECTURES[HOPPER].max_shared_bytes

    def _broken_fp8_rules(self, traits: Traits) -> Iterator[str]:
        if self.B_c % FP8_SLICE:
            yield f"with FP8, B_c must be a multiple of {FP8_SLICE}, not {self.B_c}"
        if traits.width or traits.program or traits.dropout:
            yield "FP8 has no narrow width, program or dropout"
        can_lend = self.q_in_registers and not (self.overlap_items or self.double_q)
        if self._sums_borrow_q(traits) and not can_lend:
            yield (
                "shared memory must fit: FP8's sums need Q's slot too, and so q_in_registers "
                "without overlap_items and double_q; or use fewer stages"
            )

    def _broken_kernel_rules(self, traits: Traits) -> Iterator[str]:
        if self.dtype is DType.FP8:
            yield from self._broken_fp8_rules(traits)
        budgets = FP8_CACHE_REGISTER_BUDGET if traits.fp8_cache else FRAGMENT_REGISTER_BUDGET
        budget = budgets.get(self.halves * self.B_r)
        if self.halves > 1 and self.B_r != WARPGROUP_ROWS:
            yield f"B_r must be {WARPGROUP_ROWS} with a wide head, not {self.B_r}"
        elif budget is None:
            cache = " with an FP8 cache" * traits.fp8_cache
            yield f"B_r must be one of {tuple(budgets)}{cache}, not {self.B_r}"
        elif (needed := self.fragment_registers(traits)) > budget:
            yield (
                f"fragment registers must fit: {needed} needed, B_r = {self.B_r} leaves {budget}; "
                f"lower B_c or turn q_in_registers off"
            )
        if not 32 <= self.B_c <= 256:
            yield f"B_c must be from 32 to 256, not {self.B_c}"
        if not 1 <= self.stages <= MAX_STAGES:
            yield f"stages must be from 1 to {MAX_STAGES}, not {self.stages}"
        if self.halves > 1 and self.stages % 2:
            yield f"stages must be even with a wide head, not {self.stages}"
        if self.halves > 1 and (self.overlap_items or self.double_q):
            yield "a wide head has no overlap_items or double_q"
        if (
            self.halves > 1
            and self.q_in_registers
            and not (self.is_latent and self.B_c == self.B_r)
        ):
            yield "with a wide head, q_in_registers needs a latent cache and a B_c of 64"
        if self.prefetch_blocks < 0:
            yield f"prefetch_blocks must not be negative, but it is {self.prefetch_blocks}"
        if self.ping_pong and self.halves * self.B_r < 2 * WARPGROUP_ROWS:
            yield "ping_pong needs two consumers, so B_r of 128 or more"
        if self.overlap_items and not self.persistent:
            yield "overlap_items needs persistent"
        if self.draw_tickets and not self.persistent:
            yield "draw_tickets needs persistent"
        if traits.is_decode and self.tma_store:
            yield "pack_gqa and split_kv need tma_store off"
        is_dense = not (traits.varlen or traits.kv_cache or traits.page_rows or traits.bounded_left)
        if traits.transposed_v and not (self.dtype is DType.FP8 and is_dense):
            yield "transposed_v needs FP8 queries, a dense batch and no left window"
        if traits.padded_head or traits.row_stride:
            yield "padded_head and row_stride are traits of the portable kernel only"


def _row_bytes(dtype: DType, columns: int) -> int:
    return round_up(columns * dtype.size_bytes, PANEL_BYTES)
