"""Features that change the scores. csrc/attention/score_modifier.cuh computes them."""

from collections.abc import Collection
from ctypes import c_float
from typing import Any

from fa_kernels.features.feature import Feature, Option, Param, Sizes, TensorArgument

_LIMIT = 1.7e38  # half of float32's range, as kernels multiply by log2(e)
_TINY_SCALE = 1e-30  # from here down, float32 may not tell the scale from 0


def _scale(options: Any, sizes: Sizes) -> float:
    return float(sizes.d_head**-0.5 if options.softmax_scale is None else options.softmax_scale)


class Scale(Feature):
    """Always on. A positive scale needs no code of its own: the softmax folds it in."""

    number, trait = 0, "signed_scale"
    options = (Option("softmax_scale", float, None),)
    params = (Param("scale", c_float, _scale),)

    def is_on(self, options: Any, tensors: Collection[str]) -> bool:
        return True

    def needs_trait(self, options: Any) -> bool:
        return options.softmax_scale is not None and options.softmax_scale < _TINY_SCALE

    def check(self, options: Any) -> None:
        if not abs(options.softmax_scale or 0) < _LIMIT:
            raise ValueError(
                f"softmax_scale must be finite in float32, not {options.softmax_scale}"
            )

    def modify(self, formula: Any, logits: Any, positions: Any, keys: Any) -> Any:
        return logits  # the formula scales q, before the product can overflow


class Softcap(Feature):
    number, trait = 1, "softcap"
    options = (Option("softcap", float, 0.0),)
    params = (Param("softcap", c_float, lambda options, _: options.softcap),)

    def check(self, options: Any) -> None:
        if not 0 <= options.softcap < _LIMIT:
            raise ValueError(
                f"softcap must be positive and finite, or 0 for none, not {options.softcap}"
            )

    def modify(self, formula: Any, logits: Any, positions: Any, keys: Any) -> Any:
        return formula.softcap * (logits / formula.softcap).tanh() if formula.softcap else logits


class Alibi(Feature):
    number, trait = 2, "alibi"
    tensors = (
        TensorArgument(
            "alibi_slopes",
            (("heads",), ("batch", "heads")),
            strides={"batch": "alibi_batch_stride"},
        ),
    )

    def modify(self, formula: Any, logits: Any, positions: Any, keys: Any) -> Any:
        if formula.alibi_slopes is None:
            return logits
        bias = formula.alibi_slopes.double()[..., None, None] * (keys - positions).abs()
        return logits - bias.to(logits.dtype)


class Sinks(Feature):
    number, trait = 3, "sinks"
    tensors = (TensorArgument("sinks", (("heads",),), learnable=True),)

    def extra_logit(self, formula: Any) -> Any:
        return formula.sinks
