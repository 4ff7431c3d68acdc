"""Tensors at the very edge of a mapping, where one stray read faults.

TMA makes such reads for the clipped parts of a box, which is why tensor maps start at the anchor.
"""

import contextlib
import types

import pytest
import torch
from cuda.bindings import driver

import fa_kernels
from fa_configs import DType
from fa_configs.defaults import default_config
from fa_configs.traits import Traits
from fa_kernels import reference

pytestmark = pytest.mark.gpu


def checked(result):
    status, *values = result
    assert status == driver.CUresult.CUDA_SUCCESS
    return values[0] if values else None


@contextlib.contextmanager
def lone_page():
    """The bytes of one mapped page, between two that are reserved and left unmapped."""
    memory = driver.CUmemAllocationProp()
    memory.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access = driver.CUmemAccessDesc()
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (memory.location, access.location):
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = torch.cuda.current_device()
    smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    size = checked(driver.cuMemGetAllocationGranularity(memory, smallest))
    reserved = checked(driver.cuMemAddressReserve(3 * size, 0, 0, 0))
    handle = checked(driver.cuMemCreate(size, memory, 0))
    start = int(reserved) + size
    checked(driver.cuMemMap(start, size, 0, handle, 0))
    checked(driver.cuMemSetAccess(start, size, [access], 1))
    interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
    page = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    assert page.data_ptr() == start
    yield page
    torch.cuda.synchronize()
    checked(driver.cuMemUnmap(start, size))
    checked(driver.cuMemRelease(handle))
    checked(driver.cuMemAddressFree(reserved, 3 * size))


@pytest.fixture(params=["start", "end"])
def at_edge(request):
    """Copies a tensor to that edge of a page of its own."""
    with contextlib.ExitStack() as pages:

        def place(tensor):
            page, size = pages.enter_context(lone_page()), tensor.nbytes
            edge = page[:size] if request.param == "start" else page[-size:]
            return edge.view(tensor.dtype).view(tensor.shape).copy_(tensor)

        yield place


# Five queries leave most boxes of Q and O wholly empty. Every length leaves a partial one.
LENGTHS = pytest.mark.parametrize(("seq_q", "seq_k"), [(5, 3), (70, 200), (333, 129)])


@LENGTHS
@pytest.mark.parametrize("d", [64, 128])
def test_forward(fa_gpu, at_edge, seq_q, seq_k, d):
    q, k, v = map(at_edge, fa_gpu.qkv(seq_q, seq_k, batch=2, d=d))
    o = at_edge(torch.full_like(q, torch.nan))
    config = fa_gpu.config(q) or default_config(fa_gpu.arch, DType.BF16, d, Traits())
    fa_kernels.forward(config, q, k, v, o)
    assert reference.output_accuracy(o, q, k, v).passed


@LENGTHS
def test_gradients(fa_gpu, at_edge, seq_q, seq_k):
    fa_gpu.check_gradients(*map(at_edge, fa_gpu.qkv(seq_q, seq_k)))


def test_decoding_with_empty_splits(fa_gpu, at_edge):
    q, k, v = map(at_edge, fa_gpu.qkv(1, 130))
    fa_gpu.compare(fa_gpu.cached(q, k, v, num_splits=8), reference.attention, q, k, v)
