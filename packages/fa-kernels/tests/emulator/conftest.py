"""Runs the small kernels in kernels/. Each file is one kernel, with a case for each test."""

import ctypes
import functools
import re
from pathlib import Path

import pytest
import torch

from fa_kernels.compiler.source import KernelSource
from fa_kernels.emulator.backend import emulate
from fa_kernels.emulator.host_compiler import GENERATED_FILE
from fa_kernels.problem.params import RowMap
from fa_kernels.runtime.backend import backend_for
from fa_kernels.runtime.launch import BoundKernel, Launch, Slot, TensorMapSpec

KERNELS = Path(__file__).parent / "kernels"
THREADS, SHARED_BYTES = 256, 48 * 1024


class Params(ctypes.Structure):
    _fields_ = (
        ("load_map", RowMap),
        ("store_map", RowMap),
        ("a", ctypes.c_void_p),
        ("b", ctypes.c_void_p),
        ("c", ctypes.c_void_p),
        ("which", ctypes.c_int),
        ("numbers", ctypes.c_int * 15),
    )


@functools.cache
def source_of(name):
    files = KERNELS / "harness.cuh", KERNELS / f"{name}.cuh"
    text = "".join(f'#line 1 "kernels/{file.name}"\n{file.read_text()}' for file in files)
    cases = re.findall(r"(?<!>\n)FA_DEVICE void (\w+)\(const Params&(?: p)?\)", text)
    calls = "".join(f"if (p.which == {i}) {case}(p);\n" for i, case in enumerate(cases))
    text += f"""
        #line 1 "{GENERATED_FILE}"
        struct Kernel {{
          using Params = ::Params;
          static constexpr int kThreads = {THREADS}, kSharedBytes = {SHARED_BYTES};
          static constexpr int kMinCtasPerSm = 1;
          static FA_DEVICE void run(const Params& p) {{ {calls} }}
        }};
        FA_KERNEL(test_{name}, Kernel)"""
    return KernelSource(f"test_{name}", text, THREADS, SHARED_BYTES), cases


def _launch(path, *tensors, numbers=(), blocks=1, cluster_size=1, **row_maps):
    name, case = path.split(".")
    source, cases = source_of(name)
    params = Params(which=cases.index(case), numbers=tuple(numbers))
    arguments = dict(zip("abc", tensors, strict=False))
    slots = [Slot(name, name) for name in arguments]
    for field, (index, spec, strides_bytes) in row_maps.items():
        setattr(params, field, RowMap((), 0, *strides_bytes))
        slots.append(Slot(f"{field}.origin", "abc"[index], from_anchor=True))
        slots.append(Slot(f"{field}.map", "abc"[index], 0, tensor_map=lambda _, spec=spec: spec))
    backend = backend_for(tensors[0].device)
    kernel = BoundKernel(backend, source, Params, slots)
    backend.run([Launch(kernel, params, blocks, cluster_size)], arguments, {})


@pytest.fixture
def row_map():
    """A `load_map` or `store_map` for tensor `index`, with the axes of arch/sm90/row_map.cuh."""

    def describe(index, element, dims, row_bytes, box, swizzle=128, batch_bytes=0, head_bytes=0):
        strides = (row_bytes, 16, 2**34)
        size = int(element[2:]) // 8  # from a name such as "bf16"
        spec = TensorMapSpec(size, (*dims, 2**30, 2**30), strides, (*box, 1, 1), swizzle)
        return index, spec, (batch_bytes, row_bytes, head_bytes)

    return describe


@pytest.fixture
def kernel_source():
    return lambda name: source_of(name)[0]


@pytest.fixture
def launch():
    """launch("file.case", a, b, c, numbers=..., load_map=..., store_map=...), in place."""
    return _launch


@pytest.fixture
def run():
    """Like `launch`, but on a target. Returns the tensors as the kernel leaves them.

    On a GPU the emulator runs the case as well, and must agree: exactly, unless told otherwise.
    """

    def run_on(target, path, *tensors, twin_rtol=0.0, twin_atol=0.0, **options):
        results = [tensor.to(target.device, copy=True) for tensor in tensors]
        _launch(path, *results, **options)
        results = [result.cpu() for result in results]
        if target.emulation is None:
            twins = [tensor.clone() for tensor in tensors]
            with emulate(target.arch):
                _launch(path, *twins, **options)
            torch.testing.assert_close(
                twins, results, rtol=twin_rtol, atol=twin_atol, equal_nan=True
            )
        return results

    return run_on


@pytest.fixture
def whole_numbers():
    """Small integers multiply and add exactly, in any order."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype: torch.randint(-8, 9, shape, generator=generator).to(dtype)
