"""A call's arguments that are not tensors."""

import functools
from collections import namedtuple
from typing import TYPE_CHECKING, Any

from fa_kernels import features
from fa_kernels.features.feature import Option

# These change from call to call, so they are last, and take no part in choosing a kernel.
LENGTHS = (
    Option("max_seqlen_q", int, 0),  # hints about a ragged batch, which only arrange the work
    Option("max_seqlen_k", int, 0),
    Option("cache_length", int, None, "cache_seqlens"),  # where that is one number
)
DECLARED = (
    *features.OPTIONS,
    Option(
        "program", object, None
    ),  # a score_mod and a mask_mod, as programs/tracer.py writes them
    Option("top_left", bool, False),  # the causal mask starts at the first key, as in PyTorch
    Option("return_lse", bool, False),
    Option("deterministic", bool, False),  # the forward pass always is
    Option("config", object, None),
    Option("version", object, None),  # a step of the ladder
    Option("heads_first", bool, False),  # q, k and v are (batch, heads, seq, d)
    Option("out_heads_first", bool, False),  # and so is the output
    Option("out_like_q", bool, False),  # the output's axes have the order in memory that q's have
    Option("kv_cache", bool, False),
    Option("rotary_interleaved", bool, True),
    Option("num_splits", int, 0),
    Option("batch_invariant", bool, False),
    *LENGTHS,
)

if TYPE_CHECKING:
    Options = Any
else:
    # A tuple, because every call builds and hashes one.
    Options = namedtuple(
        "Options", [o.name for o in DECLARED], defaults=[o.default for o in DECLARED]
    )

# `Options(...)` in half the time: calling the class would first pack the keywords into a dict.
new_options = functools.partial(Options.__new__, Options)


def replace(options: Options, **changes: Any) -> Options:
    """`options._replace`, in a form that torch.compile can trace."""
    return Options(**dict(zip(Options._fields, options, strict=True)) | changes)
