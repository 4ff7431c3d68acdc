"""What a call is, apart from its lengths and its batch size: all that chooses its kernels."""

from collections.abc import Collection
from typing import Any

from fa_configs.config import HEAD_TILES, LATENT_TILE, head_tile, narrow_width
from fa_configs.enums import DType
from fa_configs.traits import Traits
from fa_kernels.features import FEATURES
from fa_kernels.features.feature import Axes, Sizes
from fa_kernels.problem.options import Options
from fa_kernels.problem.params import Problem
from fa_kernels.programs.program import Program

MAX_INDEX = 10**9  # kernels count rows and tiles in int32, and add two such counts


def check_index(what: str, count: int) -> None:
    if count > MAX_INDEX:
        raise ValueError(f"{what} is {count:,}, and the limit is {MAX_INDEX:,}: split the call")


def reads_cache(names: Collection[str], options: Options) -> bool:
    """Whether K and V have room beyond the keys in use. Such a call has no backward pass."""
    if "cu_seqlens_q" in names:
        return "block_table" in names or "cu_seqlens_k" not in names
    return bool(options.kv_cache)


class Call:
    """`axes` and `dtypes` describe its tensors by name. Planners add those that they allocate."""

    def __init__(
        self,
        target: Any,
        options: Options,
        axes: dict[str, Axes],
        dtypes: dict[str, Any],
        sizes: dict[str, int],
        copied: list[str],
        program: Program | None = None,
    ) -> None:
        self.target, self.options, self.axes, self.dtypes = target, options, axes, dtypes
        self.copied = copied  # the kernels get contiguous copies of these
        self.program = program
        self.program_words: dict[int, str] = {}  # those that hold an address, and whose
        self.dtype = DType.parse(str(dtypes["q"]))
        is_fp8 = DType.parse(str(dtypes["k"])) is DType.FP8
        self.is_ragged = "cu_seqlens_q" in axes
        self.reads_cache = reads_cache(axes, options)
        self.heads, self.kv_heads = sizes["heads"], sizes["kv_heads"]
        self.group = self.heads // self.kv_heads  # query heads per KV head
        self.d_head, self.d_value = sizes["d_head"], sizes["d_value"]
        widest = max(self.d_head, self.d_value)
        self.is_latent = widest > HEAD_TILES[-1]  # the values are the keys' first columns
        self.tile_width = LATENT_TILE if self.is_latent else head_tile(widest)
        self.page_size = sizes.get("page_size", 0)
        self.kv_row_bytes = self.d_head * dtypes["k"].itemsize + self.d_value * dtypes["v"].itemsize

        self.features = [feature for feature in FEATURES if feature.is_on(options, axes)]
        lefts, rights = zip(*(feature.reach(options) for feature in self.features), strict=True)
        self.reach_left = min((n for n in lefts if n is not None), default=None)
        self.reach_right = min((n for n in rights if n is not None), default=None)
        on: dict[str, Any] = {f.trait: f.needs_trait(options) for f in self.features}
        # Those that depend on no config.
        self.traits = Traits(
            varlen=self.is_ragged,
            kv_cache=options.kv_cache or (self.is_ragged and "cu_seqlens_k" not in axes),
            d_value=128 if self.tile_width == 192 and self.d_value <= 128 else 0,
            trace="trace" in axes,
            program=program is not None,
            block_list=program is not None and program.mask is not None,
            width=0 if is_fp8 else narrow_width(widest),
            fp8_cache=is_fp8 and self.dtype is not DType.FP8,
            **on,
        )
        traits = self.traits
        if program and (
            traits.varlen or traits.kv_cache or (traits.block_list and traits.is_masked)
        ):
            raise ValueError("a program needs a dense batch, and its mask must be the only one")
        # Query heads that may share a tile. Programs and dropout take its rows for one head's.
        self.packable_heads = 1 if traits.program or traits.dropout else self.group
        self._params = [param for feature in self.features for param in feature.params]
        self._problem = Problem(
            heads=self.heads,
            group=self.group,
            d_head=self.d_head,
            d_value=self.d_value,
            page_size=self.page_size,
        )

    def add(self, name: str, axes: Axes, dtype: Any) -> None:
        self.axes[name], self.dtypes[name] = axes, dtype

    def problem(self, sizes: Sizes) -> Problem:
        """It lacks only what `Binding.problem` arranges for each launch to add."""
        problem, options = Problem.from_buffer_copy(self._problem), self.options
        problem.batch, problem.seq_q, problem.appended = sizes.batch, sizes.seq_q, sizes.appended
        problem.seq_k = sizes.seq_k if options.cache_length is None else sizes.appended
        for name, _, value in self._params:
            setattr(problem, name, value(options, sizes))
        return problem
