"""The launcher against the real driver, with a kernel that copies one box through TMA."""

import ctypes
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fa_kernels.compiler.source import KernelSource
from fa_kernels.runtime.backend import backend_for
from fa_kernels.runtime.launch import BoundKernel, Launch, Slot, TensorMap, TensorMapSpec

pytestmark = pytest.mark.gpu

KERNEL = r"""
struct alignas(64) Map { char bytes[128]; };
struct Params { Map map; const float* in; float* out; unsigned long long origin; };

extern "C" __global__ void add_one(const Params params) {
  params.out[threadIdx.x] = params.in[threadIdx.x] + 1;
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void copy_box(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) float tile[];
  const unsigned address = __cvta_generic_to_shared(tile), barrier = address + 128;
  const int low = (params.origin >> 4) % (1 << 30), high = params.origin >> 34;
  if (threadIdx.x == 0) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%1], 1; fence.proxy.async;"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], 128;"
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%2, {0, 0, %3, %4}], [%1];"
        "{ .reg .pred p; wait: mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; @!p bra wait; }"
        :: "r"(address), "r"(barrier), "l"(&params.map), "r"(low), "r"(high) : "memory");
  }
  __syncthreads();
  params.out[threadIdx.x] = tile[threadIdx.x];
}
#endif
"""


class Params(ctypes.Structure):
    _fields_ = [
        ("map", TensorMap),
        ("in", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("origin", ctypes.c_uint64),
    ]


def run(source, slots, x, out):
    backend = backend_for(x.device)
    launch = Launch(BoundKernel(backend, source, Params, slots), Params(), 1)
    backend.run([launch], {"x": x, "out": out}, {})


@pytest.fixture
def add_one(tmp_path, monkeypatch):
    """Its text is unique, so its first call compiles and loads it."""
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    source = KernelSource("add_one", f"// {uuid.uuid4()}{KERNEL}", 32, 64 << 10)
    return lambda x, out: run(source, [Slot("in", "x"), Slot("out", "out")], x, out)


def test_new_thread(add_one):
    x, out = torch.zeros(2, 32, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(add_one, x, out).result()
    assert out.eq(1).all()


def test_side_stream(add_one):
    x, out = torch.zeros(2, 32, device="cuda")
    add_one(x, out)
    x.fill_(3)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would overtake the fill
        x.fill_(5)
        add_one(x, out)
        assert out.eq(6).all()


def test_green_context(add_one):
    from torch.cuda.green_contexts import GreenContext

    x, out = torch.zeros(2, 32, device="cuda")
    add_one(x, out)
    torch.cuda.synchronize()
    context = GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    try:
        torch.cuda._sleep(50_000_000)
        x.fill_(5)
        add_one(x, out)
        assert out.eq(6).all()
    finally:
        context.pop_context()


def test_first_call_during_graph_capture(add_one):
    x, out = torch.zeros(2, 32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add_one(x, out)
    x.fill_(5)
    graph.replay()
    assert out.eq(6).all()


def test_gpu_that_is_not_current(add_one):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, out = torch.zeros(2, 32, device="cuda:1")
    add_one(x, out)
    assert torch.cuda.current_device() == 0
    assert out.eq(1).all()


@pytest.mark.parametrize("stride", [8, 0])
def test_tensor_map(stride):
    x, out = torch.randn(2, 32, device="cuda")
    backend = backend_for(x.device)
    if backend.arch.startswith("sm_8"):
        pytest.skip("needs TMA")
    spec = TensorMapSpec(4, (8, 4, 2**30, 2**30), (4 * stride, 16, 2**34), (8, 4, 1, 1), 0)
    source = KernelSource("copy_box", KERNEL, 32, 256)
    slots = [Slot("origin", "x", from_anchor=True), Slot("out", "out")]
    slots.append(Slot("map", "x", 0, tensor_map=lambda _: spec))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, source, slots, x, out).result()
    assert torch.equal(out.view(4, 8), x.as_strided((4, 8), (stride, 1)))
