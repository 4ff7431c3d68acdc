"""The type and the shape that each of a call's tensors must have."""

from collections.abc import Collection

import torch
from torch import Tensor

from fa_kernels import features
from fa_kernels.features.feature import Axes
from fa_kernels.problem.options import Options
from fa_kernels.problem.params import BLOCK_MASK, PROGRAM_TENSORS, TABLES
from fa_kernels.programs.program import CAPTURED

Tensors = dict[str, Tensor]

FP8 = torch.float8_e4m3fn
_SIXTEEN_BIT = (torch.float16, torch.bfloat16)

_CACHE_NAMES = {"k": "k_cache", "v": "v_cache", "new_k": "k", "new_v": "v"}
_RAGGED_NAMES = {"seq_q": "total_q", "seq_k": "total_k"}


def public_name(name: str, options: Options) -> str:
    """A call's tensors are named as the arguments, with a few exceptions."""
    if name == "o" and options.config is None:
        return "out"
    if name in PROGRAM_TENSORS:
        return (
            f"block_mask.{name}" if name in BLOCK_MASK else "a mask, or a tensor that a mod reads,"
        )
    return _CACHE_NAMES.get(name, name) if options.kv_cache else name


def output_dtype(element: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if element == FP8 else element


def expected_dtype(name: str, element: torch.dtype) -> torch.dtype:
    """If q has the type `element`, and so have the keys."""
    if name in ("o", "d_o"):
        return output_dtype(element)
    if name in features.TENSORS:
        dtype: torch.dtype = getattr(torch, features.TENSORS[name].dtype)
        return dtype
    if name in (*BLOCK_MASK, "trace"):
        return torch.int32
    return torch.int32 if name in TABLES else torch.float32 if name in ("lse", "d_lse") else element


def allowed_axes(names: Collection[str], options: Options) -> dict[str, tuple[Axes, ...]]:
    """For every tensor that such a call can have, in the order in which they are checked."""
    batch = () if "cu_seqlens_q" in names else ("batch",)
    keys = ("seq_k",) if "cu_seqlens_k" in names else ("batch", "seq_k")
    keys = ("cache_batch", "seq_k") if options.kv_cache else keys
    new = ("batch", "seq_new") if batch else ("seq_q",)
    keys = ("pages", "page_size") if "block_table" in names else keys

    def rows(outer: Axes, heads: str, width: str, heads_first: bool) -> Axes:
        return (outer[0], heads, outer[1], width) if heads_first else (*outer, heads, width)

    out = rows((*batch, "seq_q"), "heads", "d_value", options.out_heads_first)
    axes = {
        "q": rows((*batch, "seq_q"), "heads", "d_head", options.heads_first),
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ("batch + 1",)),
        "k": rows(keys, "kv_heads", "d_head", options.heads_first),
        "v": rows(keys, "kv_heads", "d_value", options.heads_first),
        "block_table": ("batch", "max_pages"),
        **dict.fromkeys(("seqused_q", "seqused_k"), ("batch",)),
        **dict.fromkeys(("cache_seqlens", "cache_batch_idx", "cache_leftpad"), ("batch",)),
        "new_k": (*new, "kv_heads", "d_head"),
        "new_v": (*new, "kv_heads", "d_value"),
        **dict.fromkeys(("rotary_cos", "rotary_sin"), ("positions", "rotary_dim / 2")),
        **dict.fromkeys(("o", "d_o"), out),
        **dict.fromkeys(("lse", "d_lse"), (*batch, "heads", "seq_q")),
        "trace": ("marks", "warps"),
    }
    optional = {name: tensor.shapes for name, tensor in features.TENSORS.items()}
    return {name: (shape,) for name, shape in axes.items()} | optional


def check_types(tensors: Tensors, options: Options) -> None:
    """The checks that compare no sizes, and so also suit symbolic ones."""
    q = tensors["q"]
    if q.dim() != len((allowed := allowed_axes(tensors, options)["q"])[0]):
        raise _wrong_shape("q", tensors, options, allowed, {})
    if q.dtype not in (*_SIXTEEN_BIT, FP8):
        raise TypeError(
            f"q must be float16 or bfloat16, not {q.dtype}: cast it, or use autocast. "
            "The only 8-bit type is float8_e4m3fn"
        )
    elements = _fp8_elements(tensors) if tensors["k"].dtype == FP8 else {}
    for key, tensor in tensors.items():
        name, expected = public_name(key, options), expected_dtype(key, elements.get(key, q.dtype))
        if tensor.dtype != expected and key not in CAPTURED:
            like_q = " like q" if expected == q.dtype else ""
            raise TypeError(f"{name} must be {expected}{like_q}, not {tensor.dtype}")
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}: move it there")


def _fp8_elements(tensors: Tensors) -> dict[str, torch.dtype]:
    """The types that need not be q's, if the keys are FP8."""
    q = tensors["q"].dtype
    new = tensors["new_k"].dtype if "new_k" in tensors else q
    if new != FP8 and not (q == FP8 and new in _SIXTEEN_BIT):
        new = q
    found = {"k": FP8, "v": FP8, "new_k": new, "new_v": new}
    if "rotary_cos" in tensors and FP8 in (q, new):
        raise TypeError(
            "rotary_cos and rotary_sin need q and the new k in 16 bits: rotate FP8 ones before "
            "you quantise them"
        )
    return found


def match_shapes(tensors: Tensors, options: Options) -> tuple[dict[str, Axes], dict[str, int]]:
    """Each tensor's axes, and each axis's size. Raises `ValueError` if they disagree."""
    table = allowed_axes(tensors, options)
    matched: dict[str, Axes] = {}
    sizes: dict[str, int] = {}
    for name in [name for name in table if name in tensors]:  # torch 2.11 must trace this
        shape = tensors[name].shape
        axes = next((axes for axes in table[name] if len(axes) == len(shape)), None)
        if axes is None or any(sizes.get(a, n) != n for a, n in zip(axes, shape, strict=True)):
            raise _wrong_shape(name, tensors, options, table[name], sizes)
        matched[name] = axes
        sizes.update(zip(axes, shape, strict=True))
        if name == "cu_seqlens_q":
            if shape[0] == 0:
                raise ValueError("cu_seqlens_q is empty, but it must hold batch + 1 offsets")
            sizes["batch"] = shape[0] - 1
    return matched, sizes


def _wrong_shape(
    name: str, tensors: Tensors, options: Options, allowed: tuple[Axes, ...], sizes: dict[str, int]
) -> ValueError:
    words = (_RAGGED_NAMES if "cu_seqlens_q" in tensors else {}) | sizes
    expected = " or ".join(str(tuple(words.get(a, a) for a in axes)) for axes in allowed)
    return ValueError(
        f"{public_name(name, options)} must have the shape {expected.replace(chr(39), '')}, "
        f"not {tuple(tensors[name].shape)}"
    )
