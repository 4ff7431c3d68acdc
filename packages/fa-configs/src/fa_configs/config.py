"""What every kernel config has in common: its spellings, its order and its validation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, total_ordering
from typing import ClassVar

from fa_configs.architectures import MAX_SHARED_BYTES, get_architecture
from fa_configs.enums import DType, Pass
from fa_configs.fields import Field, Word, check_types, fields_of, words_for, write_words
from fa_configs.model import calc_self_attn_flop, calc_total_flop
from fa_configs.traits import DENSE, Traits

HEAD_TILES = (64, 128, 192, 256, 512)
HALF_WIDTH = 256  # a warp has registers for this many columns; wider heads are computed in halves
LATENT_TILE = 576  # of keys whose first 512 columns are also the values
NARROW_WIDTHS = (32, 48, 80, 96, 160)  # the Hopper kernels can multiply just this much of a tile
HALF_PANEL = 32  # the one of those that the portable forward kernel has too
MMA_TILE = 16  # rows and reduction depth of one tensor-core instruction
PANEL_BYTES = 128  # a tile's rows are cut into pieces of this size
NO_FEATURES = "none"

CONFIG_CLASSES: list[type["KernelConfig"]] = []
# By kind of call and tile width: a config that lacks only its dtype and d_head.
ConfigTable = dict[tuple[str, int], Callable[..., "KernelConfig"]]


def head_tile(d_head: int) -> int:
    """The narrowest tile width that holds a real head size."""
    if d_head % 8 or not 0 < d_head <= HEAD_TILES[-1]:
        raise ValueError(f"d_head must be a multiple of 8 from 8 to {HEAD_TILES[-1]}, not {d_head}")
    return next(width for width in HEAD_TILES if width >= d_head)


def narrow_width(d_head: int) -> int:
    """The trait `width` for a real head size."""
    return next((width for width in NARROW_WIDTHS if d_head <= width < head_tile(d_head)), 0)


@total_ordering
@dataclass(frozen=True)
class KernelConfig(ABC):
    """How a kernel computes. Construction checks types only; `validate` applies the rules.

    A subclass is a frozen dataclass of `bool`, `int` and `IntEnum` fields that sets `FAMILY` and
    `PASS`. Its names, symbols and parsers all follow from that declaration.
    """

    FAMILY: ClassVar[str]  # "portable" or "hopper"
    PASS: ClassVar[Pass]
    TUPLE_SIZE: ClassVar[int] = 5  # leading fields spelled by position; the others are words
    WORDS: ClassVar[Mapping[str, str]] = {}  # for fields whose word is not their name

    dtype: DType
    d_head: int  # the tile width; a smaller real head size is a run-time argument
    B_r: int  # query rows per tile
    B_c: int  # keys per tile

    def __init_subclass__(cls) -> None:
        if "FAMILY" in vars(cls):
            CONFIG_CLASSES.append(cls)

    def __post_init__(self) -> None:
        check_types(self)

    def __lt__(self, other: object) -> bool:
        if not isinstance(other, KernelConfig):
            return NotImplemented
        return (self.prefix(), self._values()) < (other.prefix(), other._values())

    def __str__(self) -> str:
        return self.short_form()

    def _values(self) -> list[int]:
        return [getattr(self, field.name) for field in self.fields()]

    @classmethod
    def fields(cls) -> tuple[Field, ...]:
        return fields_of(cls)

    @classmethod
    def tuple_fields(cls) -> tuple[Field, ...]:
        return cls.fields()[: cls.TUPLE_SIZE]

    @classmethod
    @cache
    def words(cls) -> tuple[Word, ...]:
        return words_for(cls.fields()[cls.TUPLE_SIZE :], cls.WORDS)

    @classmethod
    def prefix(cls) -> str:
        """What stands before the short form's tuple: nothing, `hopper`, `hopper_backward`..."""
        parts = (cls.FAMILY, cls.PASS.value)
        return "_".join(part for part in parts if part not in ("portable", "forward"))

    @classmethod
    def kernel_name(cls) -> str:
        """The stem of the symbols of this class's kernels."""
        return f"flash_{cls.PASS.value}_kernel_{cls.FAMILY}".removesuffix("_portable")

    def short_form(self, include_d_head: bool = True, include_tup: bool = True) -> str:
        """The name for people: `(FP16, 128, 64, 64, 4): async+load_0_0_0_tiles`."""
        features = "+".join(write_words(self.words(), self)) or NO_FEATURES
        if not include_tup:
            return features
        shape = ", ".join(
            field.write(getattr(self, field.name)).upper()
            for field in self.tuple_fields()
            if include_d_head or field.name != "d_head"
        )
        return f"{self.prefix()}({shape}): {features}"

    def to_cpp_struct(self) -> str:
        """The config as a C++ aggregate. Optional trailing fields that are off are left out."""
        values = self._values()
        for field in reversed(self.fields()[self.TUPLE_SIZE :]):
            if field.default is None or values[-1] != field.absent:
                break
            values.pop()
        return f"{type(self).__name__}{{{', '.join(map(_cpp_literal, values))}}}"

    def total_flop(self, n_samples: int, n_heads: int, seq_len: int) -> int:
        """FLOPs of unmasked forward self-attention with this config's tiles."""
        return calc_total_flop(n_samples, n_heads, seq_len, self.B_r, self.B_c, self.d_head)

    def attn_flop(self, n_samples: int, n_heads: int, seq_len: int) -> int:
        """FLOPs of unmasked forward self-attention without tiling."""
        return calc_self_attn_flop(n_samples, n_heads, seq_len, self.d_head)

    def d_value(self, traits: Traits = DENSE) -> int:
        """The tile width of V and O."""
        return traits.d_value or min(self.d_head, HEAD_TILES[-1])

    @property
    def halves(self) -> int:
        """2 for a wide head, and otherwise 1."""
        return 2 if self.d_head > HALF_WIDTH else 1

    @property
    def is_latent(self) -> bool:
        return self.d_head == LATENT_TILE

    @property
    @abstractmethod
    def threads(self) -> int:
        """Threads per CTA."""

    def threads_for(self, traits: Traits) -> int:
        """`threads`, and any that these traits add."""
        return self.threads

    @abstractmethod
    def shared_bytes(self, traits: Traits = DENSE) -> int:
        """Dynamic shared memory per CTA."""

    @abstractmethod
    def _broken_kernel_rules(self, traits: Traits) -> Iterator[str]:
        """One message for each rule of this class's own kernel that is broken."""

    def broken_rules(self, arch: str | None = None, traits: Traits = DENSE) -> list[str]:
        """Why this config cannot run on `arch` (None: on any GPU); empty if it can."""
        return [
            *self._broken_common_rules(traits),
            *self._broken_kernel_rules(traits),
            *self._broken_hardware_rules(arch, traits),
        ]

    def is_valid(self, arch: str | None = None, traits: Traits = DENSE) -> bool:
        return not self.broken_rules(arch, traits)

    def validate(self, arch: str | None = None, traits: Traits = DENSE) -> None:
        """Raises a `ValueError` that names every broken rule."""
        if broken := self.broken_rules(arch, traits):
            raise ValueError(f"invalid config {self}: {'; '.join(broken)}")

    def _broken_common_rules(self, traits: Traits) -> Iterator[str]:
        if self.d_head not in HEAD_TILES and not (self.is_latent and self.PASS is Pass.FORWARD):
            yield f"d_head must be one of {HEAD_TILES}, or {LATENT_TILE} forward, not {self.d_head}"
        if self.B_c <= 0 or self.B_c % MMA_TILE:
            yield f"B_c must be a positive multiple of {MMA_TILE}, not {self.B_c}"
        if self.d_value(traits) != self.d_value() and (self.d_head, traits.d_value) != (192, 128):
            yield f"d_value must equal d_head, or be 128 with d_head 192, not {traits.d_value}"
        widths = [width for width in NARROW_WIDTHS if head_tile(width) == self.d_head]
        is_half_panel = self.PASS is Pass.FORWARD and traits.width == HALF_PANEL
        has_width = self.FAMILY == "hopper" or is_half_panel
        if traits.width and not (has_width and traits.width in widths):
            yield f"width {traits.width} needs a Hopper config whose tile is the next wider one"
        if self.dtype is DType.FP8 and (self.FAMILY, self.PASS) != ("hopper", Pass.FORWARD):
            yield "FP8 needs a Hopper forward config"
        if self.halves > 1 and (self.dtype is DType.FP8 or traits.fp8_cache or traits.descaled):
            yield f"FP8 and descales need a d_head up to {HALF_WIDTH}"
        if traits.fp8_cache and (self.dtype is DType.FP8 or self.PASS is not Pass.FORWARD):
            yield "fp8_cache needs a 16-bit forward config"
        rows = traits.page_rows
        if rows not in (0, 1) and (rows < 0 or rows % MMA_TILE or self.B_c % rows):
            yield f"page_rows must be 1, or a multiple of {MMA_TILE} that divides B_c, not {rows}"
        if traits.row_stride < 0 or traits.row_stride % 8:
            yield f"row_stride must be 0 or a positive multiple of 8, not {traits.row_stride}"

    def _broken_hardware_rules(self, arch: str | None, traits: Traits) -> Iterator[str]:
        limit = MAX_SHARED_BYTES
        if arch is not None:
            target = get_architecture(arch)
            limit = target.max_shared_bytes
            if self.FAMILY == "hopper" and target.capability != (9, 0):
                yield f"a Hopper config needs sm_90a, not {arch}: use a portable config"
        if (needed := self.shared_bytes(traits)) > limit:
            yield (
                f"shared memory must fit: {needed} bytes needed, "
                f"{arch or 'the largest GPU'} has {limit}; use smaller tiles"
            )


def _cpp_literal(value: int) -> str:
    if isinstance(value, DType):
        names = {DType.FP16: "Float16", DType.BF16: "BFloat16", DType.FP8: "Float8_e4m3fn"}
        return f"torch::k{names[value]}"
    if isinstance(value, IntEnum):
        return f"{type(value).__name__}::{value.name.lower()}"
    return str(value).lower()
