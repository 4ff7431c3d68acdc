"""The `torch.library` operators, through which tracers, modes and transforms see the kernels."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fa_kernels.autograd import derivatives, gradients
from fa_kernels.autograd.flops import count_flops
from fa_kernels.autograd.signature import Signature
from fa_kernels.autograd.vmap import vmap_rule
from fa_kernels.planning import fp8, quantize
from fa_kernels.planning.backward import learnt
from fa_kernels.planning.dispatch import execute
from fa_kernels.planning.forward import ForwardPlannerWithLse
from fa_kernels.planning.shapes import Tensors, check_types, output_dtype
from fa_kernels.problem.options import Options
from fa_kernels.problem.params import PROGRAM_TENSORS
from fa_kernels.runtime.torch_internals import record_for_func_grad, teach_flop_counters

# Exported programs hold these, so they only gain trailing arguments with defaults. `Signature`
# appends those of the features that are not listed.
_SCORE_OPTIONS = (
    "float? softmax_scale, bool causal, SymInt window_left, SymInt window_right, float softcap, "
    "str? config"
)
_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? alibi_slopes, Tensor? cu_seqlens_q, "
    f"Tensor? cu_seqlens_k, Tensor? block_table, {_SCORE_OPTIONS}, bool top_left, "
    "SymInt max_seqlen_k, bool deterministic"
)
_PROGRAM = ", ".join(["str? program=None", *(f"Tensor? {name}=None" for name in PROGRAM_TENSORS)])
_SERVING = "SymInt max_seqlen_q=0, bool batch_invariant=False"
_RAGGED = f"{_SERVING}, Tensor? seqused_q=None, Tensor? seqused_k=None, int num_splits=0"
ATTENTION = Signature(f"{_ATTENTION}, {_PROGRAM}, {_RAGGED}")
BACKWARD = Signature(
    f"{_ATTENTION}, Tensor o, Tensor lse, Tensor d_o, Tensor? d_lse, {_PROGRAM}, {_RAGGED}"
)
KV_CACHE = Signature(
    "Tensor q, Tensor(a!) k, Tensor(b!) v, Tensor? new_k, Tensor? new_v, Tensor? rotary_cos, "
    "Tensor? rotary_sin, Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
    f"Tensor? block_table, Tensor? sinks, Tensor? alibi_slopes, {_SCORE_OPTIONS}, "
    f"SymInt? cache_length, bool rotary_interleaved, int num_splits, {_SERVING}, "
    "Tensor? cu_seqlens_q=None",
    kv_cache=True,
)

_library = torch.library.Library("fa_kernels", "FRAGMENT")


def _define(
    name: str,
    signature: Signature,
    returns: str,
    real: Any,
    fake: Any,
    mutates: tuple[str, ...] = (),
) -> Any:
    """`real` and `fake` take a call's tensors and options."""
    operator = torch.library.custom_op(
        f"fa_kernels::{name}",
        lambda *arguments: real(*signature.unflatten(arguments)),
        mutates_args=mutates,
        schema=f"({signature.parameters}) -> {returns}",
    )
    operator.register_fake(lambda *arguments: fake(*signature.unflatten(arguments)))
    teach_flop_counters(
        getattr(torch.ops.fa_kernels, name),
        lambda *arguments, out_val=None: count_flops(*signature.unflatten(arguments)),
    )
    for key in ("AutogradCPU", "AutogradCUDA"):
        _guard_autograd(name, key)
    return operator


def _guard_autograd(name: str, key: str) -> None:
    """A custom operator's own autograd kernel drops tangents, and fails under torch.func."""
    operator = getattr(torch.ops.fa_kernels, name).default
    kernel = torch.library.get_kernel(f"fa_kernels::{name}", key)

    def guarded(keyset: Any, *arguments: Any) -> Any:
        derivatives.refuse_tangents(arguments)
        if name in _DERIVATIVES and derivatives.under_func_grad(arguments):
            return record_for_func_grad(operator, *_DERIVATIVES[name], keyset, arguments)
        return kernel.call_boxed(keyset, *arguments)

    _library.impl(name, guarded, key, with_keyset=True)


def _forward(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    results = execute(ForwardPlannerWithLse, tensors, options)
    return results["o"], results["lse"]


def _fake_forward(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    check_types(tensors, options)  # sizes may be symbols, so only the real operator checks them
    q = tensors["q"]
    *batch, seq_q, heads, _ = q.shape
    out = q.new_empty((*batch, seq_q, heads, tensors["v"].shape[-1]), dtype=output_dtype(q.dtype))
    return out, q.new_empty((*batch, heads, seq_q), dtype=torch.float32)


def _backward(tensors: Tensors, options: Options) -> list[Tensor]:
    return list(gradients.run_backward(tensors, options).values())


def _fake_backward(tensors: Tensors, options: Options) -> list[Tensor]:
    q, k, v, *others = (tensors[name] for name in learnt(tensors, options))
    return [x.new_empty(x.shape) for x in (q, k, v)] + [
        x.new_empty(x.shape, dtype=torch.float32) for x in others
    ]


attention = _define("attention", ATTENTION, "(Tensor, Tensor)", _forward, _fake_forward)
attention_with_kvcache = _define(
    "attention_with_kvcache", KV_CACHE, "(Tensor, Tensor)", _forward, _fake_forward, ("k", "v")
)
attention_backward = _define("attention_backward", BACKWARD, "Tensor[]", _backward, _fake_backward)


def gradients_by_name(tensors: Tensors, options: Options) -> Tensors:
    found = attention_backward(*BACKWARD.flatten(tensors, options))
    return dict(zip(learnt(tensors, options), found, strict=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    gradients.save(ctx, *ATTENTION.unflatten(inputs), *output)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    found = gradients.differentiate(ctx, d_out, d_lse, gradients_by_name)
    return tuple(found.get(name) for name in ATTENTION.names)


_DERIVATIVES: dict[str, tuple[Any, Any]] = {
    "attention": (_differentiate, _save),
    "attention_backward": (derivatives.refuse_second_derivative, lambda *_: None),
}
attention.register_autograd(_differentiate, setup_context=_save)
attention_backward.register_autograd(derivatives.refuse_second_derivative)
attention.register_vmap(vmap_rule(attention, ATTENTION))
attention_backward.register_vmap(vmap_rule(attention_backward, BACKWARD))


@torch.library.custom_op("fa_kernels::refuse_gradients", mutates_args=())
def refuse_gradients(d_out: Tensor) -> Tensor:
    """An operator, so that a compiled backward pass raises when it runs, not when it is traced."""
    raise NotImplementedError(derivatives.NO_CACHE_GRADIENTS)


refuse_gradients.register_fake(lambda d_out: d_out.new_empty(()))


@torch.library.custom_op("fa_kernels::quantize_fp8", mutates_args=())
def quantize_fp8(q: Tensor, k: Tensor, v: Tensor, rotate: bool) -> list[Tensor]:
    quantize.check(tensors := {"q": q, "k": k, "v": v})
    return quantize.quantize(tensors, rotate)


@quantize_fp8.register_fake
def _fake_quantize(q: Tensor, k: Tensor, v: Tensor, rotate: bool) -> list[Tensor]:
    return list(quantize.empty_results({"q": q, "k": k, "v": v}).values())


def _refuse_fp8_gradients(*_: Any) -> NoReturn:
    raise NotImplementedError(fp8.NO_GRADIENTS)


quantize_fp8.register_autograd(_refuse_fp8_gradients)
