"""Everything that can be wrong with a call and shows without reading a tensor's values."""

import torch

from fa_configs.config import HEAD_TILES
from fa_kernels.planning.call import Call, public_name

MAX_INDEX = 10**9  # kernels count rows and tiles in int32, and add two such counts
PAGE_MULTIPLE = 16
ROTARY_MULTIPLE = 16
MAX_SPLITS = 256

_FLOAT32_MAX = torch.finfo(torch.float32).max
_INDEX_TABLES = ("cache_seqlens", "cache_batch_idx", "cache_leftpad")

Axis = int | str  # a required size, or the name of a free one


def check_call(call: Call) -> None:
    check_types(call)
    _check_shapes(call)
    _check_heads(call)
    _check_modifiers(call)
    if call.options.kv_cache:
        _check_cache(call)
        _check_rotary(call)
    if "o" in call.tensors:
        _check_output(call)
    check_index("the number of queries times the query heads per KV head", call.seq_q * call.group)
    check_index("the number of keys", call.seq_k)
    check_index("the batch size times the number of heads", call.batch * call.heads)


def check_index(what: str, count: int) -> None:
    if count > MAX_INDEX:
        raise ValueError(f"{what} is {count:,}, and the limit is {MAX_INDEX:,}: split the call")


def _public_name(call: Call, name: str) -> str:
    return public_name(name, call.options.kv_cache)


def expected_dtype(name: str, element: torch.dtype) -> torch.dtype:
    if name in ("cu_seqlens_q", "cu_seqlens_k", "block_table", *_INDEX_TABLES):
        return torch.int32
    return torch.float32 if name in ("alibi_slopes", "sinks", "lse", "d_lse") else element


def check_types(call: Call) -> None:
    """The checks that compare no sizes, and so also suit symbolic ones."""
    q = call.tensors["q"]
    rows = ("total_q",) if call.is_ragged else ("batch", "seq_q")
    _check_shape(call, "q", (*rows, "heads", "d_head"))
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"q must be float16 or bfloat16, not {q.dtype}: cast it, or use autocast")
    for spec in call.tensors.specs:
        name = _public_name(call, spec.name)
        expected = expected_dtype(spec.name, q.dtype)
        if spec.dtype != expected:
            like_q = " like q" if expected == q.dtype else ""
            raise TypeError(f"{name} must be {expected}{like_q}, not {spec.dtype}")
        if spec.device != q.device:
            raise ValueError(f"{name} is on {spec.device}, but q is on {q.device}: move it there")


def _check_shape(call: Call, name: str, *allowed: tuple[Axis, ...]) -> None:
    """Passes if the tensor is absent, or has one of the allowed shapes."""
    if name not in call.tensors:
        return
    shape = call.tensors[name].shape
    for axes in allowed:
        pairs = zip(axes, shape, strict=False)
        if len(axes) == len(shape) and all(isinstance(a, str) or a == n for a, n in pairs):
            return
    expected = " or ".join(map(str, allowed)).replace("'", "")
    raise ValueError(f"{_public_name(call, name)} must have the shape {expected}, not {shape}")


def _check_shapes(call: Call) -> None:
    tensors = call.tensors
    if call.is_ragged:
        _check_shape(call, "cu_seqlens_q", ("batch + 1",))
        if call.batch < 0:
            raise ValueError("cu_seqlens_q is empty, but it must hold batch + 1 offsets")
        _check_shape(call, "cu_seqlens_k", (call.batch + 1,))

    rows: tuple[Axis, ...]
    if "block_table" in tensors:
        rows = ("pages", "page_size")
    elif call.is_ragged:
        rows = ("total_k",)
    else:
        rows = ("cache_batch" if call.options.kv_cache else call.batch, "seq_k")
    _check_shape(call, "k", (*rows, "kv_heads", call.d_head))
    _check_shape(call, "v", (*tensors["k"].shape[:-1], "d_value"))

    if "block_table" in tensors:
        _check_shape(call, "block_table", (call.batch, "max_pages"))
        check_index("the row stride of block_table", tensors["block_table"].strides[0])
        if tensors["k"].is_empty or call.page_size % PAGE_MULTIPLE:
            raise ValueError(
                f"a paged cache needs at least one page, and a page size that is a multiple of "
                f"{PAGE_MULTIPLE}; {_public_name(call, 'k')} has the shape {tensors['k'].shape}"
            )


def _check_heads(call: Call) -> None:
    if not call.heads or not call.kv_heads or call.heads % call.kv_heads:
        raise ValueError(
            f"the number of query heads ({call.heads}) must be a positive multiple of the number "
            f"of KV heads ({call.kv_heads}); heads are the second axis from the end"
        )
    for name, size in (("q", call.d_head), (_public_name(call, "v"), call.d_value)):
        if size % 8 or not 0 < size <= HEAD_TILES[-1]:
            raise ValueError(
                f"the head size of {name} must be a multiple of 8 up to {HEAD_TILES[-1]}, "
                f"not {size}"
            )


def _check_modifiers(call: Call) -> None:
    if not abs(call.scale) < _FLOAT32_MAX / 2:
        raise ValueError(f"softmax_scale must be finite in float32, not {call.scale}")
    if not 0 <= call.options.softcap < _FLOAT32_MAX / 2:
        raise ValueError(
            f"softcap must be positive and finite, or 0 for none, not {call.options.softcap}"
        )
    _check_shape(call, "alibi_slopes", (call.heads,), (call.batch, call.heads))
    _check_shape(call, "sinks", (call.heads,))
    if "alibi_slopes" in call.tensors:
        check_index("the row stride of alibi_slopes", call.tensors["alibi_slopes"].strides[0])


def _check_cache(call: Call) -> None:
    tensors, length = call.tensors, call.options.cache_length
    for name in _INDEX_TABLES:
        _check_shape(call, name, (call.batch,))
    if call.page_size and "cache_batch_idx" in tensors:
        raise ValueError("cache_batch_idx does not go with block_table: index the table instead")
    cache_batch = tensors["k"].shape[0]
    if not call.page_size and "cache_batch_idx" not in tensors and cache_batch < call.batch:
        raise ValueError(
            f"k_cache holds {cache_batch} sequences, but q has {call.batch}: pass cache_batch_idx"
        )
    if ("new_k" in tensors) != ("new_v" in tensors):
        raise ValueError("k and v are appended together: pass both or neither")
    if "new_k" in tensors:
        _check_shape(call, "new_k", (call.batch, "seq_new", call.kv_heads, call.d_head))
        _check_shape(call, "new_v", (call.batch, call.appended, call.kv_heads, call.d_value))
        if length is None and "cache_seqlens" not in tensors:
            raise ValueError("appending k and v needs cache_seqlens, to say where they go")
        _check_writable(call, "k")
        _check_writable(call, "v")
    if length is not None and length < 0:
        raise ValueError(f"cache_seqlens must not be negative, but it is {length}")
    if (needed := (length or 0) + call.appended) > call.capacity:
        raise ValueError(
            f"cache_seqlens and the appended keys need {needed} rows, "
            f"but the cache holds {call.capacity} for each sequence"
        )
    if not 0 <= call.options.num_splits <= MAX_SPLITS:
        raise ValueError(
            f"num_splits must be from 1 to {MAX_SPLITS}, or 0 to choose, "
            f"not {call.options.num_splits}"
        )


def _check_rotary(call: Call) -> None:
    tensors = call.tensors
    if ("rotary_cos" in tensors) != ("rotary_sin" in tensors):
        raise ValueError("rotary_cos and rotary_sin go together: pass both or neither")
    if "rotary_cos" not in tensors:
        return
    if "new_k" not in tensors:
        raise ValueError("rotary_cos and rotary_sin need k and v to append")
    _check_shape(call, "rotary_cos", ("positions", "rotary_dim / 2"))
    positions, pairs = tensors["rotary_cos"].shape
    _check_shape(call, "rotary_sin", (positions, pairs))
    if 2 * pairs % ROTARY_MULTIPLE or not 0 < 2 * pairs <= call.d_head:
        raise ValueError(
            f"rotary_cos covers {2 * pairs} columns, which must be a multiple of "
            f"{ROTARY_MULTIPLE} up to the head size, {call.d_head}"
        )
    if positions < max(call.seq_k, 1):
        raise ValueError(
            f"rotary_cos has {positions} positions, but a sequence may reach {call.seq_k}"
        )


def _check_output(call: Call) -> None:
    _check_shape(call, "o", call.out_shape)
    _check_writable(call, "o")


def _check_writable(call: Call, name: str) -> None:
    spec = call.tensors[name]
    axes = zip(spec.shape, spec.strides, strict=True)
    if not spec.is_empty and any(size > 1 and stride == 0 for size, stride in axes):
        raise ValueError(f"{_public_name(call, name)} is written, so it cannot be an expanded view")
