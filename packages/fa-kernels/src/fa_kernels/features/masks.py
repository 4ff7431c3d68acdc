"""Features that hide keys. csrc/attention/mask.cuh computes them, and they intersect.

Bounds beyond the lengths hide nothing, and are cut so that kernels cannot overflow on them.
"""

from collections.abc import Collection
from ctypes import c_int32
from typing import Any

from fa_kernels.features.feature import Feature, Option, Param, Sizes


def _right_bound(options: Any, sizes: Sizes) -> int:
    if not options.causal:
        return int(min(options.window_right, sizes.seq_q))
    return sizes.seq_q - sizes.seq_k if options.top_left else 0


def _left_bound(options: Any, sizes: Sizes) -> int:
    return int(min(options.window_left, sizes.seq_k + sizes.appended))


class RightBound(Feature):
    """A causal mask, or a window's right end."""

    number, trait = 4, "causal"
    options = (Option("causal", bool, False), Option("window_right", int, -1, "window_size[1]"))
    params = (Param("window_right", c_int32, _right_bound),)

    def is_on(self, options: Any, tensors: Collection[str]) -> bool:
        return bool(options.causal or options.window_right >= 0)

    def reach(self, options: Any) -> tuple[int | None, int | None]:
        return None, 0 if options.causal else options.window_right

    def hides(self, formula: Any, positions: Any, keys: Any) -> Any:
        right = 0 if formula.causal else formula.window_size[1]
        return keys - positions > right if right >= 0 else None


class LeftBound(Feature):
    number, trait = 5, "window"
    options = (Option("window_left", int, -1, "window_size[0]"),)
    params = (Param("window_left", c_int32, _left_bound),)

    def is_on(self, options: Any, tensors: Collection[str]) -> bool:
        return bool(options.window_left >= 0)

    def reach(self, options: Any) -> tuple[int | None, int | None]:
        return options.window_left, None

    def hides(self, formula: Any, positions: Any, keys: Any) -> Any:
        left = formula.window_size[0]
        return positions - keys > left if left >= 0 else None


def _chunk(options: Any, sizes: Sizes) -> int:
    return int(min(options.attention_chunk, sizes.seq_k + sizes.appended + 1))


class Chunks(Feature):
    """Positions are cut into chunks from 0 on, and a query sees only the keys of its own."""

    number, trait = 6, "chunked"
    options = (Option("attention_chunk", int, 0),)
    params = (Param("attention_chunk", c_int32, _chunk),)

    def check(self, options: Any) -> None:
        if options.attention_chunk < 0:
            raise ValueError(
                f"attention_chunk must be positive, or 0 for none, not {options.attention_chunk}"
            )

    def reach(self, options: Any) -> tuple[int | None, int | None]:
        return options.attention_chunk - 1, options.attention_chunk - 1

    def first_key(self, options: Any, position: int) -> int:
        return int(position - position % options.attention_chunk)

    def hides(self, formula: Any, positions: Any, keys: Any) -> Any:
        size = formula.attention_chunk
        return positions // size != keys // size if size else None
