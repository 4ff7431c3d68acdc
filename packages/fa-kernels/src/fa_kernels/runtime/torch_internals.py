"""Every private name of torch's that this package uses. Each has a test."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

Allocator = Callable[[Any, Any, torch.dtype], Tensor]

_OPERATOR_TYPES = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
increment_versions = torch._C._increment_version
_empty_on_current_gpu: Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def is_watched() -> bool:
    """Whether a tracer, a mode or a transform needs to see operators."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_under_func_grad(tensor: Tensor) -> bool:
    return bool(torch._C._functorch.is_gradtrackingtensor(tensor)) and tensor.requires_grad


def is_batched_gradient(tensor: Tensor) -> bool:
    """What `is_grads_batched=True` passes to a backward function."""
    return not torch.compiler.is_compiling() and torch._C._functorch.is_legacy_batchedtensor(tensor)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the Python around it that serves only torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def current_stream_getter(index: int) -> Callable[[], int]:
    """torch.cuda.current_stream builds a Python object, which costs as much as a launch."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, index)


def allocator_like(tensor: Tensor) -> Allocator:
    """Makes tensors on this one's device, from a tuple of sizes, one of strides and a type.

    Compiled graphs allocate without the dispatcher, in a third of the time. That function knows
    only the current GPU, and does not fill the memory as the deterministic mode should.
    """
    if (
        tensor.is_cuda
        and tensor.get_device() == torch._C._cuda_getDevice()
        and not torch._C._get_deterministic_algorithms()
    ):
        return _empty_on_current_gpu
    return lambda shape, strides, dtype: tensor.new_empty_strided(shape, strides, dtype=dtype)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def assume_constant_result(function: Any) -> Any:
    """torch.compiler's decorator, less the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True
    return function


def teach_flop_counters(operator: Any, formula: Callable[..., Any]) -> None:
    """Even those that exist already, and so have their own copy of the registry."""
    from torch.utils import flop_counter

    def dispatch(mode: Any, *call: Any) -> Any:
        mode.counter.flop_registry.setdefault(operator, formula)
        return mode.__torch_dispatch__(*call)

    flop_counter.register_flop_formula(operator, get_raw=True)(formula)
    torch.library.register_torch_dispatch(operator.default, flop_counter._FlopCounterMode, dispatch)


def is_operator(function: object) -> bool:
    """Whether it is one of `torch.ops`."""
    return isinstance(function, _OPERATOR_TYPES)


def base_of(view: Tensor) -> Tensor | None:
    return view._base


class _OneLevel(torch.autograd.function._SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *arguments: Any) -> Any:
        operator, ctx.differentiate, save, keyset = call
        # A function's forward runs with both modes off, but the levels below must still record.
        with (
            torch.enable_grad(),
            forward_ad._set_fwd_grad_enabled(True),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            results = operator.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)
        save(ctx, arguments, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> Any:
        return (None, *ctx.differentiate(ctx, *d_results))[: len(ctx.needs_input_grad)]


def record_for_func_grad(
    operator: Any, differentiate: Any, save: Any, keyset: Any, arguments: tuple[Any, ...]
) -> Any:
    """An autograd kernel for one level of torch.func.grad, like a built-in operator's."""
    with enable_single_level_autograd_function():
        return _OneLevel.apply((operator, differentiate, save, keyset), *arguments)  # type: ignore[attr-defined]


def jagged_axis(tensor: Any) -> int:
    return int(tensor._ragged_idx)


def longest_if_known(jagged: Any) -> Any:
    """Finding it out would wait for the GPU."""
    return jagged._maybe_max_seqlen


def jagged_like(jagged: Any, values: Tensor) -> Tensor:
    """`nested_tensor_from_jagged` refuses to be traced from within an operator."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    return nested_view_from_values_offsets_lengths(  # type: ignore[no-any-return]
        values,
        jagged.offsets(),
        None,
        min_seqlen=jagged._maybe_min_seqlen,
        max_seqlen=jagged._maybe_max_seqlen,
    )


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = inspect.getattr_static(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def sdpa_replaced(attend: Callable[..., Tensor]) -> Iterator[None]:
    """Each call of PyTorch's SDPA becomes `attend(original, ...)`."""
    from torch.nested._internal import ops as jagged_ops
    from torch.nn.attention.bias import CausalBias, CausalVariant

    name = "scaled_dot_product_attention"
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU")  # one kernel serves every device
    dense = functools.partial(kernel.call_boxed, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))
    jagged, biased = jagged_ops.jagged_scaled_dot_product_attention, CausalBias._dispatch  # type: ignore[attr-defined]

    # These two subclasses answer before the dispatcher is asked. What they reduce to a plain call
    # comes back through it.
    def attend_jagged(query: Any, *rest: Any, **keywords: Any) -> Any:
        if query.is_nested and query.dim() > 3 and query._ragged_idx == 1:
            return jagged(query, *rest, **keywords)
        return attend(jagged, query, *rest, **keywords)

    def attend_biased(
        query: Any, key: Any, value: Any, attn_mask: Any, *rest: Any, **keywords: Any
    ) -> Any:
        square = attn_mask.seq_len_q == attn_mask.seq_len_kv
        if square or attn_mask.variant == CausalVariant.UPPER_LEFT:
            return biased(query, key, value, attn_mask, *rest, **keywords)
        return attend(biased, query, key, value, attn_mask, *rest, **keywords)

    library = torch.library.Library("aten", "IMPL")
    with (
        _replaced(jagged_ops, "jagged_scaled_dot_product_attention", attend_jagged),
        _replaced(CausalBias, "_dispatch", staticmethod(attend_biased)),
    ):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                # The first comes before autograd, so tracers see what we call. vmap has its own.
                for key in (
                    "CompositeImplicitAutograd",
                    "FuncTorchBatchedDecomposition",
                    "FuncTorchVmapMode",
                ):
                    library.impl(name, functools.partial(attend, dense), key)
            yield
        finally:
            library._destroy()


def compile_caches_tagged(tag: str) -> contextlib.AbstractContextManager[None]:
    """Adds to `torch.compiler.config.cache_key_tag`. Setting that would reach only this thread."""
    config: Any = torch.compiler.config
    entry = config._config["cache_key_tag"]
    return _replaced(entry, "env_value_force", config.cache_key_tag + tag)
