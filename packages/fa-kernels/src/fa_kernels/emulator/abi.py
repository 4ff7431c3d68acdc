"""The structs of machine/launch.h, and how tensors and tensor maps become them."""

import ctypes
from ctypes import c_uint32, c_uint64
from typing import Any

import torch

from fa_kernels.compiler.structs import StructReader
from fa_kernels.emulator.host_compiler import TWIN_ROOT
from fa_kernels.runtime.launch import BoundKernel, TensorMapSpec

# Nothing is read there. Between Linux's heap and its mappings, it has tensors on both sides.
ANCHOR = 0x7000_0000_0000

_read = StructReader(TWIN_ROOT).read
Region: Any = _read("machine/launch.h", "Region")
TensorMapFields: Any = _read("machine/launch.h", "TensorMapFields")
MachineLaunch: Any = _read("machine/launch.h", "Launch")
_MAX_RANK = len(Region().sizes)


def region_of(tensor: torch.Tensor) -> Region:
    """The bytes that a kernel may touch. A view whose axes overlap counts as its whole span."""
    if tensor.numel() == 0:
        return Region()
    span = run = tensor.element_size()
    axes: list[tuple[int, int]] = []
    overlaps = False
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        stride = step * tensor.element_size()
        if size == 1 or stride == 0:
            continue
        overlaps |= stride < span
        if stride == run and not axes:
            run *= size
        else:
            axes.insert(0, (size, stride))
        span += (size - 1) * stride
    if overlaps or len(axes) > _MAX_RANK:
        run, axes = span, []
    begin = tensor.data_ptr()
    return Region(begin, begin + span, run, len(axes), *zip(*axes, strict=True))


def encode_tensor_map(spec: TensorMapSpec) -> bytes:
    strides = (spec.element_bytes, *spec.strides_bytes)
    return bytes(
        TensorMapFields(ANCHOR, spec.dims, strides, spec.box, len(spec.dims), spec.swizzle_bytes)
    )


def fill_slots(params: int, kernel: BoundKernel, arguments: dict[str, Any]) -> None:
    """The twin of `BoundKernel::fill` in the launcher."""
    for slot in kernel.placed_slots(ANCHOR, encode_tensor_map):
        offset, size, name, axis, scale, addend, encode = slot
        value = _value_of(arguments[name], axis) * scale + addend
        if encode is not None:
            encoded = encode(value)
            ctypes.memmove(params + offset, encoded, len(encoded))
        elif size == 8 or value < 2**31:
            (c_uint64 if size == 8 else c_uint32).from_address(params + offset).value += value
        else:
            raise ValueError(f"a stride of {name} exceeds 32 bits")


def _value_of(argument: torch.Tensor | int, axis: int) -> int:
    if isinstance(argument, int):
        return argument
    if axis < 0:
        return argument.data_ptr() if argument.numel() else ANCHOR
    return argument.stride(axis) if argument.numel() and argument.shape[axis] > 1 else 0
