"""What a kernel computes, as far as it is fixed at compile time."""

from dataclasses import dataclass

from fa_configs.fields import check_types


@dataclass(frozen=True, order=True)
class Traits:
    """Everything is off by default: dense, unmasked attention."""

    causal: bool = False  # keys are bounded on the right: a causal mask, or a right window
    window: bool = False  # keys are bounded on the left
    varlen: bool = False
    kv_cache: bool = False
    page_rows: int = 0  # rows per copy from a paged cache, gcd(page_size, B_c) or 1; 0 is unpaged
    softcap: bool = False
    alibi: bool = False
    sinks: bool = False
    signed_scale: bool = False  # softmax_scale is zero or negative
    split_kv: bool = False  # a tile's keys may be split among CTAs
    pack_gqa: bool = False  # the query heads of a KV head share tiles
    d_value: int = 0  # tile width of V and O; 0 is the config's d_head
    padded_head: bool = False  # the real head is narrower than the tile (portable only)
    row_stride: int = 0  # elements between rows of Q, K, V and O (portable only); 0 is run-time
    chunked: bool = False  # a query sees only the keys of its own chunk
    trace: bool = False  # consumer warps record when they change phase (Hopper only)
    dropout: bool = False
    program: bool = False  # generated code modifies or masks the scores
    block_list: bool = False  # that code has a mask, and lists say which blocks to visit
    width: int = 0  # columns that are multiplied, if fewer than the tile has (Hopper only)
    descaled: bool = False  # FP8 tensors come with descales
    fp8_cache: bool = False  # K and V are FP8, and are widened to the config's 16-bit type
    no_lse: bool = False  # nothing needs the log-sum-exp, which saves FP8 queries a sum
    transposed_v: bool = False  # a kernel before this one has transposed V, for FP8 queries

    def __post_init__(self) -> None:
        check_types(self)

    @property
    def bounded_left(self) -> bool:
        """Whether some mask hides keys to the left of a query."""
        return self.window or self.chunked

    @property
    def bounded_right(self) -> bool:
        return self.causal or self.chunked

    @property
    def is_masked(self) -> bool:
        return self.bounded_left or self.bounded_right

    @property
    def is_uneven(self) -> bool:
        """Whether the tiles of one head may differ much in cost."""
        return self.bounded_right or self.block_list

    @property
    def is_decode(self) -> bool:
        """Whether there are so few query rows that the narrow decode configs suit."""
        return self.pack_gqa or self.split_kv


DENSE = Traits()
