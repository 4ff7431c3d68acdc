"""The launcher against a fake driver, which needs no GPU."""

import ctypes
import dataclasses
import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cuda import pathfinder
from cuda.bindings.driver import CUtensorMapDataType, CUtensorMapSwizzle

from fa_kernels.compiler.source import KernelSource
from fa_kernels.emulator import abi
from fa_kernels.runtime import cuda
from fa_kernels.runtime.cuda import CudaBackend
from fa_kernels.runtime.launch import BoundKernel, Buffer, Launch, Slot, TensorMap, TensorMapSpec

launcher = pytest.importorskip(
    "fa_kernels.runtime._launcher", reason="the launcher is built when fa-kernels is installed"
)

SOURCE = KernelSource("idle", 'extern "C" __global__ void idle() {}', 384, 200_000)
SPEC = TensorMapSpec(2, (128, 2**31, 3, 2), (2**39, 0, 256), (64, 128, 1, 1))
MAP = Slot("map", "first", 0, tensor_map=lambda _: SPEC)
SLOTS = [
    MAP,
    Slot("origin", "first", from_anchor=True),
    Slot("out", "second"),
    Slot("rows.data", "first"),
]


class Rows(ctypes.Structure):
    _fields_ = [("count", c_int), ("data", c_void_p)]


class Params(ctypes.Structure):
    _fields_ = [("map", TensorMap), ("origin", c_uint64), ("out", c_void_p), ("rows", Rows)]


class EncodedMap(ctypes.Structure):
    _fields_ = [
        ("address", c_uint64),
        ("dims", c_uint64 * 5),
        ("strides", c_uint64 * 4),
        ("box", c_uint32 * 5),
        *((name, c_uint32) for name in ("rank", "element", "swizzle")),
    ]


class LaunchRecord(ctypes.Structure):
    _fields_ = [
        *(
            (name, c_uint64)
            for name in ("count", "device", "blocks", "threads", "shared", "stream", "cluster")
        ),
        ("green", c_uint64),
        ("params", Params),
    ]


def build_library(path, *arguments, text=None):
    command = ["g++", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", path, *arguments]
    subprocess.run(command, input=text, text=True, check=True)
    return str(path)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_library(
        tmp_path_factory.mktemp("driver") / "libcuda.so.1",
        f"-I{pathfinder.find_nvidia_header_directory('cudart')}",
        Path(__file__).with_name("fake_driver.cpp"),
    )


class FakeDriver:
    def __init__(self, library):
        self.calls = ctypes.CDLL(library)
        self.calls.last_launch.restype = ctypes.POINTER(LaunchRecord)
        self.streams = {0: 0, 1: 0}

    def control(self, name):
        return c_int.in_dll(self.calls, name)

    @property
    def last(self):
        return self.calls.last_launch().contents


def properties(index):
    return SimpleNamespace(name=f"Fake H100 {index}", major=9, minor=0, multi_processor_count=132)


@pytest.fixture
def driver(library, monkeypatch):
    fake = FakeDriver(library)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", fake.streams.get, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    yield fake
    for name in ("capturing", "init_result", "launch_result", "encode_result"):
        fake.control(name).value = 0


@pytest.fixture
def prepare(library, driver):
    def prepare(device=0, blocks=5, slots=SLOTS, **options):
        params = Params(rows=Rows(count=7, data=-64))
        backend = CudaBackend(device, library)
        launches = [Launch(BoundKernel(backend, SOURCE, Params, slots), params, blocks, **options)]
        names = ("first", "second")
        return lambda *given: backend.run(launches, dict(zip(names, given, strict=False)), {})

    return prepare


@pytest.fixture
def tensors():
    return torch.empty(64), torch.empty(64)


def test_links_neither_torch_nor_cuda():
    needed = subprocess.check_output(["readelf", "-d", launcher.__file__], text=True)
    assert "libc.so" in needed
    assert not [name for name in ("libtorch", "libc10", "libcuda") if name in needed]


def test_describes_the_gpu(library, driver):
    backend = CudaBackend(1, library)
    assert (backend.name, backend.arch) == ("Fake H100 1", "sm_90a")
    assert (backend.sm_count, backend.max_shared_bytes) == (132, 232448)


def test_each_call_gets_its_own_addresses(prepare, driver, tensors):
    run = prepare(blocks=2**31 - 1)
    for first, second in (tensors, tensors[::-1]):
        run(first, second)
        last = driver.last
        assert (last.blocks, last.threads, last.shared) == (2**31 - 1, 384, 200_000)
        assert last.params.out == second.data_ptr()
        assert (last.params.rows.count, last.params.rows.data) == (7, first.data_ptr() - 64)
        anchor = EncodedMap.from_buffer(last.params.map).address
        assert (anchor + last.params.origin) % 2**64 == first.data_ptr()


def test_only_a_launch_in_clusters_mentions_them(prepare, driver, tensors):
    for cluster_size, attribute in [(2, 2), (1, 0)]:
        prepare(blocks=6, cluster_size=cluster_size)(*tensors)
        assert (driver.last.blocks, driver.last.cluster) == (6, attribute)
    with pytest.raises(ValueError, match="divide 5 blocks"):
        prepare(blocks=5, cluster_size=2)


def test_a_tensor_map_starts_at_the_anchor(prepare, driver, tensors):
    prepare()(*tensors)
    encoded = EncodedMap.from_buffer(driver.last.params.map)
    assert encoded.address == c_uint64.in_dll(driver.calls, "last_allocation").value
    assert c_uint64.in_dll(driver.calls, "last_allocation_bytes").value >= 128 << 10
    assert encoded.rank == 4
    assert (encoded.dims[:4], encoded.strides[:3]) == ([128, 2**31, 3, 2], [2**39, 0, 256])
    assert encoded.box[:4] == [64, 128, 1, 1]
    assert encoded.element == CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16
    assert encoded.swizzle == CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B


def test_a_tensor_map_is_encoded_once(prepare, driver, tensors):
    before = driver.control("maps_encoded").value
    run = prepare()
    run(*tensors)
    run(*tensors[::-1])
    assert driver.control("maps_encoded").value == before + 1


def test_only_a_field_without_a_slot_is_a_null_pointer(prepare, driver, tensors):
    prepare(slots=[])(*tensors)
    assert driver.last.params.out is None
    prepare()(tensors[0], torch.empty(0))
    assert driver.last.params.out == c_uint64.in_dll(driver.calls, "last_allocation").value


@pytest.mark.parametrize(
    ("argument", "axis", "added"),
    [
        (torch.empty(3, 5)[:, :2], 0, 20),
        (torch.empty(1, 5), 0, 0),
        (torch.empty(3, 5)[:, :0], 0, 0),
        (9, -1, 36),
    ],
)
def test_strides_and_integers_are_added_as_in_the_emulator(prepare, driver, argument, axis, added):
    slots = [Slot("rows.count", "first", axis, scale=4)]
    prepare(slots=slots)(argument)
    twin = Params(rows=Rows(count=7))
    abi.fill_slots(
        ctypes.addressof(twin), BoundKernel(None, SOURCE, Params, slots), {"first": argument}
    )
    assert driver.last.params.rows.count == twin.rows.count == 7 + added
    with pytest.raises(ValueError, match="stride of first exceeds 32 bits"):
        prepare(slots=[Slot("rows.count", "first", 0, scale=2**31)])(torch.empty(2))


def test_the_workspace_is_one_allocation(library, driver, monkeypatch):
    def allocate(size_bytes, device):
        memory.append(torch.ones(size_bytes, dtype=torch.uint8))
        return memory[-1]

    memory, backend, before = [], CudaBackend(0, library), driver.last.count
    monkeypatch.setattr(cuda, "_new_storage", allocate)
    backend.launcher.uses_scratch = False
    slots = [Slot("out", "sums"), Slot("rows.data", "flags"), Slot("rows.count", "sums", 0)]
    launch = Launch(BoundKernel(backend, SOURCE, Params, slots), Params(), 1)
    workspace = {"sums": Buffer((3, 25), torch.float32), "flags": Buffer((2,), torch.int32, True)}
    backend.run([launch, launch], {}, workspace)
    (block,), params = memory, driver.last.params
    assert driver.last.count == before + 2
    assert (params.out, params.rows.data) == (block.data_ptr(), block.data_ptr() + 512)
    assert params.rows.count == 25
    assert (block == 0).nonzero().flatten().tolist() == list(range(512, 520))


def test_a_small_workspace_is_its_streams_own(library, driver, monkeypatch):
    def address(stream, size_bytes=1000):
        driver.streams[0] = stream
        backend.run([launch], {}, {"sums": Buffer((size_bytes,), torch.uint8)})
        return driver.last.params.out

    backend, allocated = CudaBackend(0, library), torch.empty(1)
    monkeypatch.setattr(cuda, "_new_storage", lambda *_, device: allocated)
    launch = Launch(BoundKernel(backend, SOURCE, Params, [Slot("out", "sums")]), Params(), 1)
    first = [address(stream) for stream in range(8)]
    assert [address(stream, 2 << 20) for stream in range(8)] == first
    assert len({*first, allocated.data_ptr()}) == 9
    assert address(8) == address(0, (2 << 20) + 1) == allocated.data_ptr()
    driver.control("capturing").value = 1
    assert address(0) == allocated.data_ptr()


def test_a_layout_knows_all_but_the_lengths():
    def describe(tensor):
        return launcher.describe({"x": tensor}, -3, 64)

    x = torch.empty(4, 6, 16, dtype=torch.bfloat16)
    for longer in (torch.empty(9, 7, 16, dtype=x.dtype), x[:2], x.transpose(0, 1)):
        assert describe(longer)[0] == describe(x)[0]
        assert describe(longer)[1] != describe(x)[1]
    odd_rows = torch.empty(4, 6, 17, dtype=x.dtype)[..., :16]
    others = [
        x,
        x.half(),
        x[0],
        x[:0],
        x[:1],
        x[..., 1:],
        x[..., ::2],
        x[:1].expand_as(x),
        odd_rows,
    ]
    assert len({describe(other)[0] for other in others}) == len(others)


def test_no_blocks_is_no_launch(prepare, driver, tensors):
    before = driver.last.count
    prepare(blocks=0)(*tensors)
    assert driver.last.count == before


def test_follows_the_current_stream_of_its_own_gpu(prepare, driver, tensors):
    run = prepare(device=1)
    driver.calls.set_device(0)
    for stream in (0x7F00_0000_1000, 0):
        driver.streams.update({0: 0xBAD, 1: stream})
        run(*tensors)
        assert (driver.last.device, driver.last.stream) == (1, stream)
        assert driver.calls.current_device() == 0


def test_keeps_a_green_context_of_its_own_gpu(prepare, driver, tensors):
    run = prepare(device=1)
    driver.calls.set_device(1)
    run(*tensors)
    for device, kept in [(1, True), (0, False)]:
        driver.calls.set_green_context(device)
        run(*tensors)
        assert (driver.last.device, driver.last.green) == (1, kept)
        assert driver.calls.current_device() == device


def test_a_refused_tensor_map_names_the_way_out(prepare, driver, tensors):
    driver.control("encode_result").value = 1
    with pytest.raises(RuntimeError, match="FA_PORTABLE=1"):
        prepare()(*tensors)


def test_threads_without_a_context_share_one_prepared_launch(prepare, driver):
    def work(_):
        tensor = torch.empty(64)
        for _ in range(500):
            run(tensor, tensor)
            assert driver.last.params.out == tensor.data_ptr()
        return driver.calls.current_device()

    with ThreadPoolExecutor(4) as pool:
        run = pool.submit(prepare).result()
        assert list(pool.map(work, range(4))) == [-1] * 4


def test_first_load_during_graph_capture(prepare, driver, tensors):
    driver.control("capturing").value = 1
    prepare(blocks=11)(*tensors)
    assert driver.last.blocks == 11
    assert driver.calls.capture_is_strict()


@pytest.fixture
def counter_on(library, driver):
    """Launches on a stream, and gives the address of the counter that the kernel got."""
    backend = CudaBackend(0, library)
    kernel = BoundKernel(backend, SOURCE, Params, counter="out")
    launches = itertools.cycle(Launch(kernel, Params(), n, uses_counter=True) for n in (1, 2))

    def counter_on(stream):
        driver.streams[0] = stream
        backend.run([next(launches)], {}, {})
        begin, end = (c_uint64.in_dll(driver.calls, f"zeroed_{x}").value for x in ("begin", "end"))
        assert begin <= driver.last.params.out <= end - 4
        return driver.last.params.out

    return counter_on


def test_launches_share_a_counter_only_within_a_stream(counter_on):
    first, other, again = map(counter_on, (0x1000, 0, 0x1000))
    assert first == again != other


def test_every_captured_launch_keeps_a_counter_to_itself(counter_on, driver):
    eager = counter_on(0x1000)
    driver.control("capturing").value = 1
    captured = {counter_on(0x1000) for _ in range(40_000)}  # more than are allocated at once
    assert len(captured - {eager}) == 40_000
    assert driver.calls.capture_is_strict()


def test_a_kernel_is_loaded_and_the_anchor_allocated_once(library, driver):
    backend, before = CudaBackend(0, library), driver.control("modules_loaded").value
    anchor = c_uint64.in_dll(driver.calls, "last_allocation").value
    for blocks in (1, 2):
        launch = Launch(BoundKernel(backend, SOURCE, Params, [MAP]), Params(), blocks)
        backend.run([launch], {"first": torch.empty(4)}, {})
    assert c_uint64.in_dll(driver.calls, "last_allocation").value == anchor
    assert driver.control("modules_loaded").value == before + 1


def test_failures_name_the_kernel_and_restore_the_context(prepare, driver, tensors):
    run = prepare(device=1)
    driver.calls.set_device(0)
    with pytest.raises(TypeError, match="idle lacks the argument second"):
        run(tensors[0])
    driver.control("launch_result").value = 700
    with pytest.raises(RuntimeError, match=r"Launching idle failed: .* \(CUDA error 700\)"):
        run(*tensors)
    assert driver.calls.current_device() == 0


def test_too_much_shared_memory(library, driver):
    source = dataclasses.replace(SOURCE, shared_bytes=300_000)
    with pytest.raises(ValueError, match=r"needs 300000 bytes.*has 232448"):
        _ = BoundKernel(CudaBackend(0, library), source, Params).loaded


def test_missing_driver(tmp_path, driver):
    with pytest.raises(RuntimeError, match=r"driver was not found.*Install it"):
        CudaBackend(0, str(tmp_path / "libcuda.so.1"))


def test_old_driver(tmp_path, driver):
    old = build_library(tmp_path / "libcuda.so.1", "-xc", "-", text="int cuInit() { return 0; }")
    with pytest.raises(RuntimeError, match=r"too old.*Update it"):
        CudaBackend(0, old)


def test_driver_without_a_gpu(library, driver):
    driver.control("init_result").value = 100
    with pytest.raises(RuntimeError, match="nvidia-smi"):
        CudaBackend(0, library)
