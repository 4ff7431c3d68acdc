"""Other people's attention kernels, which ours are raced against."""

import importlib
import importlib.util
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import fa_kernels
from fa_bench.measure.contenders import Call, Contender, Forward, flash_forward, with_autograd
from fa_bench.measure.inputs import Inputs
from fa_bench.measure.results import REFERENCE_NAMES, Role
from fa_configs.config import HALF_WIDTH
from fa_configs.enums import DType
from fa_configs.workload import Workload

_PACKAGES = {
    "v2_package": "flash_attn_2_cuda",
    "v3": "flash_attn_interface",
    "v4": "flash_attn.cute",
}
_OURS_ON_FP8 = ("contiguous", "quantizing")


def references_for(workload: Workload, keys: Collection[str] | None = None) -> list[Contender]:
    """The references that `keys` name; by default those installed that suit the workload."""
    if keys is None and (workload.is_step or workload.is_latent):
        return []  # none of them takes such a cache, so it is held against a limit
    if keys is None and workload.d_head > HALF_WIDTH:
        keys = ["efficient"]  # the others refuse such heads
    if keys is None:
        keys = ["v2", "cudnn", *(key for key, name in _PACKAGES.items() if _is_installed(name))]
        keys += ["flex"] * workload.has_window + ["contiguous"] * bool(workload.page_size)
        keys += ["16_bit"] * (workload.kv_dtype is DType.FP8) + ["quantizing"] * _quantizes(
            workload
        )
    return [_reference(key) for key in REFERENCE_NAMES if key in keys]


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # its parent package is missing
        return False


def _reference(key: str) -> Contender:
    forward, context = _REFERENCES[key]

    def bind(inputs: Inputs) -> Call:
        takes_fp8 = key in _OURS_ON_FP8 or (key == "v3" and not inputs.workload.fp8_cache)
        inputs = inputs if takes_fp8 else inputs.in_16_bits
        return with_autograd(forward(inputs), inputs)

    return Contender(REFERENCE_NAMES[key], Role.REFERENCE, bind, context)


def _refuse(workload: Workload, *, ragged: bool = False, window: bool = False) -> None:
    """Raises for a paged cache, and for the kinds of workload that are flagged."""
    for kind, refused in {
        "a paged cache": workload.page_size is not None,
        "a ragged batch": ragged and workload.lengths is not None,
        "a window": window and workload.has_window,
    }.items():
        if refused:
            raise NotImplementedError(f"it is not called with {kind}")


def _heads_first(attend: Callable[..., Tensor], inputs: Inputs, **options: Any) -> Forward:
    q, k, v = (x.transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v))
    options["enable_gqa"] = inputs.workload.heads != inputs.workload.kv_heads
    return lambda: attend(q, k, v, **options).transpose(1, 2)


def _needs_bottom_right(workload: Workload) -> bool:
    return workload.causal and workload.seq_q not in (1, workload.seq_k)


def _sdpa(inputs: Inputs) -> Forward:
    """The contender's context enables one back end, so PyTorch cannot pick another."""
    workload = inputs.workload
    _refuse(workload, ragged=True, window=True)
    if _needs_bottom_right(workload):
        raise NotImplementedError("SDPA's causal mask aligns top left")
    causal = workload.causal and workload.seq_q > 1  # a lone query sees all
    return _heads_first(scaled_dot_product_attention, inputs, is_causal=causal)


def _torch_flash(inputs: Inputs) -> Forward:
    """SDPA has no windows, ragged batches or bottom-right masks, but the operator under it does."""
    workload = inputs.workload
    if workload.lengths is None and not workload.has_window and not _needs_bottom_right(workload):
        return _sdpa(inputs)
    _refuse(workload)
    offsets = inputs.table(inputs.key_offsets) if workload.lengths else None
    operator = partial(
        torch.ops.aten._flash_attention_forward,
        *(inputs.q, inputs.k, inputs.v, offsets, offsets),
        *(workload.seq_q, workload.seq_k, 0.0, workload.causal, False),
        window_size_left=workload.window[0],
        window_size_right=workload.window[1],
    )
    return lambda: operator()[0]


def _flex(inputs: Inputs) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    workload = inputs.workload
    _refuse(workload, ragged=True)
    bounds = (workload.window[0], 0 if workload.causal else workload.window[1])
    left, right = (workload.seq_k if bound < 0 else bound for bound in bounds)
    shift = workload.seq_k - workload.seq_q
    first, last = shift - left, shift + right

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= query + first) & (key <= query + last)

    torch.compiler.reset()  # every shape compiles anew, and Dynamo limits recompilations
    mask = create_block_mask(visible, None, None, workload.seq_q, workload.seq_k, inputs.q.device)
    compiled: Any = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    return _heads_first(compiled, inputs, block_mask=mask)


def _flex_context() -> Any:
    """A backward that reuses its saved tensors' memory could run only once."""
    return importlib.import_module("torch._functorch.config").patch(donated_buffer=False)


def _package(module: str, inputs: Inputs) -> Forward:
    _refuse(inputs.workload)
    library = importlib.import_module(module)
    options: dict[str, Any] = {}
    if module == _PACKAGES["v4"]:  # it spells no bound as None, and decodes with flash_attn_func
        options["window_size"] = tuple(None if n < 0 else n for n in inputs.workload.window)
        if inputs.workload.decode:
            options["num_splits"] = 0  # its default is one split; 0 lets it choose
        inputs = replace(inputs, workload=replace(inputs.workload, decode=False))
    forward: Callable[[], Any] = flash_forward(library, inputs, **options)
    # Some releases return the log-sum-exp as well.
    return lambda: out[0] if isinstance(out := forward(), tuple) else out


def _contiguous(inputs: Inputs) -> Forward:
    """Our own default on the same keys without pages, which shows what paging costs."""
    if inputs.workload.is_step:
        raise NotImplementedError("a server's step is always paged")
    return flash_forward(fa_kernels, replace(inputs, paged_cache=None))


def _quantizes(workload: Workload) -> bool:
    return workload.dtype is DType.FP8 and not workload.decode and workload.lengths is None


def _quantizing(inputs: Inputs) -> Forward:
    """quantize_fp8 on 16-bit tensors, then our default on the FP8 ones that the check knows."""
    if not _quantizes(inputs.workload):
        raise NotImplementedError("it is for a dense batch in fp8")
    wide, attend = inputs.in_16_bits, flash_forward(fa_kernels, inputs)

    def forward() -> Tensor:
        fa_kernels.quantize_fp8(wide.q, wide.k, wide.v)
        return attend()

    return forward


_REFERENCES: dict[str, tuple[Callable[[Inputs], Forward], Callable[[], Any]]] = {
    "v2": (_torch_flash, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)),
    "v2_package": (partial(_package, "flash_attn"), nullcontext),
    "v3": (partial(_package, _PACKAGES["v3"]), nullcontext),
    "v4": (partial(_package, _PACKAGES["v4"]), nullcontext),
    "cudnn": (_sdpa, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)),
    "efficient": (_sdpa, partial(sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION)),
    "flex": (_flex, _flex_context),
    "contiguous": (_contiguous, nullcontext),
    "16_bit": (partial(flash_forward, fa_kernels), nullcontext),
    "quantizing": (_quantizing, nullcontext),
}
