"""What the adapters of both versions share."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from fa_kernels.api.arguments import length_hint, window_bounds, with_dropout, with_optional
from fa_kernels.autograd import gradients, routing
from fa_kernels.autograd.padding import needs_padding, pad_heads
from fa_kernels.planning.planner import is_addressable
from fa_kernels.planning.scalars import parse
from fa_kernels.planning.shapes import Tensors
from fa_kernels.problem.options import Options

_Function = Callable[..., Any]

_OUR_NAMES = {
    "s_aux": "sinks",  # as vLLM's fork and transformers call them
    "page_table": "block_table",
    "return_attn_probs": "return_lse",
    "window_size_left": "window_left",
    "window_size_right": "window_right",
    "is_causal": "causal",
    "sequed_q": "seqused_q",
    "sequed_k": "seqused_k",
    "rng_state": "dropout_seed",
    "softmax_lse": "lse",
    "dout": "d_o",
    "out": "o",
    "out_": "o",
}

calls: Counter[str] = Counter()  # that returned, by function, outside compiled graphs


def counted(function: _Function) -> _Function:
    @functools.wraps(function)
    def adapter(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        if not torch.compiler.is_compiling():  # it would compile again for each count
            calls[function.__name__] += 1
        return result

    # Libraries tell one release from another by its arguments, and do not all follow __wrapped__.
    adapter.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return adapter


def refuse(**arguments: Any) -> None:
    """For those that we lack. Each is None unless the caller used it."""
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"{name} is not supported by fa_kernels, which stands in for FlashAttention here"
            )


def adapts(
    target: _Function, lacks: Collection[str] = (), ignores: Collection[str] = ()
) -> Callable[[_Function], _Function]:
    """For a function that only declares FlashAttention's arguments, and perhaps checks them.

    They go on to `target` as keywords, under our names. Those that it `lacks` must not be used.
    """

    def decorate(declared: _Function) -> _Function:
        defaults = {p.name: p.default for p in inspect.signature(declared).parameters.values()}
        passed = {n: _OUR_NAMES.get(n, n) for n in defaults if n not in (*lacks, *ignores)}
        unset, names = (None, inspect.Parameter.empty), list(defaults)
        usual = {name: defaults[name] for name in passed if defaults[name] not in unset}

        @functools.wraps(declared)
        def adapter(*arguments: Any, **keywords: Any) -> Any:
            declared(*arguments, **keywords)  # Python refuses what does not fit the signature
            given = usual | dict(zip(names, arguments, strict=False)) | keywords
            refuse(**{n: given[n] for n in lacks if n in given and given[n] != defaults[n]})
            return target(**{passed[n]: value for n, value in given.items() if n in passed})

        return counted(adapter)

    return decorate


def call_of(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> tuple[Tensors, Options]:
    """Sorts keywords into tensors and options."""
    if "window_size" in given:
        given["window_left"], given["window_right"] = window_bounds(given.pop("window_size"))
    options = {name: given.pop(name) for name in Options._fields if name in given}
    return with_optional({"q": q, "k": k, "v": v}, *given.items()), Options(**options)


def forward_pass(o: Tensor | None = None, **given: Any) -> tuple[Any, ...]:
    """(out, lse, None, rng_state). The third would be the probabilities, which no kernel keeps."""
    if given.get("block_table") is not None and given.get("seqused_k") is not None:
        del given["cu_seqlens_k"]  # with pages it gives only lengths
    for name in ("max_seqlen_q", "max_seqlen_k"):
        given[name] = length_hint(name, given.get(name))
    tensors, options = call_of(**given, return_lse=True)
    with_dropout(tensors, options.dropout_p)
    attend = routing.attend if o is None else functools.partial(routing.attend_into, o)
    return *attend(tensors, options), None, tensors.get("dropout_seed")


def backward_pass(dq: Any = None, dk: Any = None, dv: Any = None, **given: Any) -> None:
    """Writes the gradients, from an output and a log-sum-exp that may cover more keys.

    FlashAttention returns a scratch buffer as well.
    """
    if not given.get("dropout_p"):
        given["dropout_seed"] = None
    elif given.get("dropout_seed") is None:
        raise ValueError("with dropout_p, pass the rng_state that the forward pass returned")
    tensors, options = call_of(**given)
    options, buffers = parse(options), {"q": dq, "k": dk, "v": dv}
    routing.require_tensors(tensors)
    into = {name: x for name, x in buffers.items() if x is not None}
    for name, x in into.items():
        like = tensors[name]
        if (x.shape, x.dtype, x.device) != (like.shape, like.dtype, like.device):
            raise ValueError(f"d{name} must have the shape, the type and the device of {name}")
    with torch.no_grad():
        if needs_padding(tensors):
            found = routing.backward_pass(*pad_heads(tensors, options))
        elif routing.backward_needs_operator(tensors) or not all(map(_is_writable, into.values())):
            found = routing.backward_pass(tensors, options)
        else:
            gradients.run_backward(tensors, options, into)
            return
        for name, x in into.items():
            x.copy_(found[name][..., : x.shape[-1]])


def _is_writable(x: Tensor) -> bool:
    return is_addressable("q", x) and 0 not in x.stride()
