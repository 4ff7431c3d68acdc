"""The `torch.library` operators, through which autograd and `torch.compile` see the kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from fa_configs.config import KernelConfig
from fa_configs.parsing import parse_kernel_name_into_config
from fa_kernels.dispatch import Tensors, execute
from fa_kernels.planning.call import Call, Options
from fa_kernels.planning.checks import check_types
from fa_kernels.planning.forward import plan_forward
from fa_kernels.planning.tensors import TensorSpec, TensorTable

_SCORE_OPTIONS = (
    "float? softmax_scale, bool causal, SymInt window_left, SymInt window_right, float softcap, "
    "str? config"
)
_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? alibi_slopes, Tensor? cu_seqlens_q, "
    f"Tensor? cu_seqlens_k, Tensor? block_table, {_SCORE_OPTIONS}, bool top_left, "
    "SymInt max_seqlen_k, bool deterministic"
)
_BACKWARD = f"{_ATTENTION}, Tensor o, Tensor lse, Tensor d_o, Tensor? d_lse"
_KV_CACHE = (
    "Tensor q, Tensor(a!) k, Tensor(b!) v, Tensor? new_k, Tensor? new_v, Tensor? rotary_cos, "
    "Tensor? rotary_sin, Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
    f"Tensor? block_table, Tensor? sinks, Tensor? alibi_slopes, {_SCORE_OPTIONS}, "
    "SymInt? cache_length, bool rotary_interleaved, int num_splits"
)

_read_config = functools.lru_cache(256)(parse_kernel_name_into_config)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _write_config(config: KernelConfig) -> str:
    return config.short_form()


class Signature:
    """Converts between a call's tensors and options, and an operator's flat arguments."""

    def __init__(self, parameters: str, **implied: Any) -> None:
        self.parameters = parameters
        self.names = [parameter.split()[-1] for parameter in parameters.split(",")]
        self._implied = implied

    def flatten(self, tensors: Tensors, options: Options) -> list[Any]:
        values = dict(zip(Options._fields, options, strict=True)) | tensors
        values["config"] = None if options.config is None else _write_config(options.config)
        return [values.get(name) for name in self.names]

    def unflatten(self, arguments: tuple[Any, ...]) -> tuple[Tensors, Options]:
        values = dict(zip(self.names, arguments, strict=True))
        options = {name: values.pop(name) for name in Options._fields if name in values}
        options["config"] = options["config"] and _read_config(options["config"])
        tensors = {name: tensor for name, tensor in values.items() if tensor is not None}
        return tensors, Options(**options, **self._implied)


ATTENTION = Signature(_ATTENTION, return_lse=True)
BACKWARD = Signature(_BACKWARD)
KV_CACHE = Signature(_KV_CACHE, return_lse=True, kv_cache=True)


def _forward_operator(name: str, signature: Signature, mutates: tuple[str, ...] = ()) -> Any:
    def real(*arguments: Any) -> tuple[Tensor, Tensor]:
        results = execute(plan_forward, *signature.unflatten(arguments))
        return results["o"], results["lse"]

    def fake(*arguments: Any) -> tuple[Tensor, Tensor]:
        # Sizes may be symbols here, so they are checked only when the real operator runs.
        tensors, options = signature.unflatten(arguments)
        specs = (TensorSpec(n, t.shape, (), t.dtype, t.device) for n, t in tensors.items())
        call, q = Call(TensorTable(specs), options), tensors["q"]
        check_types(call)
        return q.new_empty(call.out_shape), q.new_empty(call.lse_shape, dtype=torch.float32)

    schema = f"({signature.parameters}) -> (Tensor, Tensor)"
    operator = torch.library.custom_op(name, real, mutates_args=mutates, schema=schema)
    operator.register_fake(fake)
    return operator


attention = _forward_operator("fa_kernels::attention", ATTENTION)
attention_with_kvcache = _forward_operator(
    "fa_kernels::attention_with_kvcache", KV_CACHE, mutates=("k", "v")
)


@torch.library.custom_op(
    "fa_kernels::attention_backward",
    mutates_args=(),
    schema=f"({_BACKWARD}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def attention_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the sinks. Without sinks the last is empty."""
    from fa_kernels.planning.backward import plan_backward

    tensors, options = BACKWARD.unflatten(arguments)
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    results = execute(plan_backward, tensors, options)
    d_sinks = results["d_sinks"] if "sinks" in tensors else tensors["lse"].new_empty(0)
    return results["d_q"], results["d_k"], results["d_v"], d_sinks


@attention_backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    d_sinks = q.new_empty(0 if sinks is None else sinks.shape, dtype=torch.float32)
    return *(x.new_empty(x.shape) for x in (q, k, v)), d_sinks


_TENSOR_COUNT = _ATTENTION.count("Tensor")


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_TENSOR_COUNT], *output)
    ctx.options = inputs[_TENSOR_COUNT:]
    ctx.set_materialize_grads(False)  # most callers never use the log-sum-exp


def _differentiate(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    *inputs, o, lse = ctx.saved_tensors
    if inputs[ATTENTION.names.index("block_table")] is not None:
        raise NotImplementedError("gradients through block_table are not supported")
    d_o = torch.zeros_like(o) if d_o is None else d_o
    *d_qkv, d_sinks = attention_backward(*inputs, *ctx.options, o, lse, d_o, d_lse)
    gradients = (*d_qkv, None if inputs[ATTENTION.names.index("sinks")] is None else d_sinks)
    return gradients + (None,) * (len(ATTENTION.names) - len(gradients))


attention.register_autograd(_differentiate, setup_context=_save)
