"""`emulate()`, and the backend that it installs for CPU tensors."""

import contextlib
import ctypes
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fa_configs.architectures import HOPPER, get_architecture
from fa_kernels.compiler.source import KernelSource
from fa_kernels.emulator.abi import ANCHOR, MachineLaunch, Region, encode_tensor_map, region_of
from fa_kernels.emulator.faults import fault_from
from fa_kernels.emulator.host_compiler import build_kernel, build_machine
from fa_kernels.runtime.backend import PreparedLaunch, cpu_backend
from fa_kernels.runtime.launch import Launch

_MAX_SM_COUNT = 256
_PARAMS_ALIGNMENT = 128


@dataclasses.dataclass
class Emulation:
    """What `emulate()` yields: its settings, and totals over the launches inside it so far."""

    arch: str
    sm_count: int
    seed: int
    launches: int = 0
    shared_wavefronts: int = 0
    bank_conflicts: int = 0  # wavefronts beyond those that the accesses need at best
    softmax_guesses: int = 0  # 16-row tiles that speculative softmax tried without a maximum
    softmax_misses: int = 0  # and those of them that it had to redo


_TOTALS = ("shared_wavefronts", "bank_conflicts", "softmax_guesses", "softmax_misses")
_emulations: list[Emulation] = []
_machine_lock = threading.Lock()  # the machine runs one launch at a time


@contextlib.contextmanager
def emulate(arch: str = HOPPER, *, sm_count: int = 3, seed: int = 0) -> Iterator[Emulation]:
    """Run the kernels for `arch` on CPU tensors inside this block.

    The emulator is a checker and says nothing about speed. A kernel that races, deadlocks or leaves
    its tensors raises a RuntimeError that says where. `sm_count` is small, so that persistent
    blocks get several work items each. `seed` chooses the order in which warps run.
    """
    if not (isinstance(sm_count, int) and 1 <= sm_count <= _MAX_SM_COUNT):
        raise ValueError(f"sm_count must be an integer from 1 to {_MAX_SM_COUNT}; got {sm_count!r}")
    if not isinstance(seed, int):
        raise ValueError(f"seed must be an integer; got {seed!r}")
    emulation = Emulation(get_architecture(arch).name, sm_count, seed)
    with cpu_backend(EmulatorBackend(emulation.arch, sm_count)):
        _emulations.append(emulation)
        try:
            yield emulation
        finally:
            _emulations[:] = [other for other in _emulations if other is not emulation]


@dataclasses.dataclass(frozen=True)
class EmulatorBackend:
    """Backends with the same settings are equal, so plans outlive one `emulate()` block."""

    arch: str
    sm_count: int

    @property
    def name(self) -> str:
        return f"emulated {self.arch}"

    @property
    def max_shared_bytes(self) -> int:
        return get_architecture(self.arch).max_shared_bytes

    def prepare(self, launch: Launch) -> PreparedLaunch:
        source = launch.source
        if source.shared_bytes > self.max_shared_bytes:
            raise ValueError(
                f"{source.symbol} needs {source.shared_bytes} bytes of shared memory, and "
                f"{self.name} has {self.max_shared_bytes}. Choose smaller tiles."
            )
        if launch.cluster_size > self.sm_count:
            raise ValueError(f"{source.symbol} runs in clusters, so sm_count must be at least 2.")
        return _EmulatedLaunch(self, launch)


class _EmulatedLaunch:
    def __init__(self, backend: EmulatorBackend, launch: Launch) -> None:
        self._backend = backend
        self._launch = launch
        self._library, self._entry = _load_kernel(launch.source)
        self._params = launch.anchored_params(ANCHOR, encode_tensor_map)
        self._pointer_slots = launch.pointer_slots()
        self._counter_offset = launch.counter_offset()

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        if not _emulations:
            raise RuntimeError("CPU tensors can be used only inside `with fa_kernels.emulate():`.")
        if any(tensor is not None and tensor.device.type != "cpu" for tensor in tensors):
            raise ValueError("The emulator takes only CPU tensors.")
        emulation = _emulations[-1]
        buffer = ctypes.create_string_buffer(len(self._params) + 2 * _PARAMS_ALIGNMENT)
        params = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % _PARAMS_ALIGNMENT
        self._write_params(params, tensors)
        counter = torch.zeros(1, dtype=torch.int32, device="cpu")
        if self._counter_offset is not None:
            ctypes.c_uint64.from_address(params + self._counter_offset).value = counter.data_ptr()
            tensors = (*tensors, counter)
        launch = MachineLaunch(
            kernel=self._entry,
            params=params,
            params_bytes=len(self._params),
            regions=(Region * len(tensors))(*map(region_of, tensors)),
            region_count=len(tensors),
            blocks=self._launch.blocks,
            cluster_size=self._launch.cluster_size,
            sm_count=self._backend.sm_count,
            is_hopper=self._backend.arch == HOPPER,
            seed=emulation.seed << 32 | emulation.launches,
        )
        with _machine_lock:
            report = _load_machine()(launch)
            emulation.launches += 1
            for total in _TOTALS:
                setattr(emulation, total, getattr(emulation, total) + getattr(launch, total))
        symbol = self._launch.source.symbol
        if report is not None:
            raise fault_from(report.decode(), symbol, self._library, emulation.seed)
        if left := counter.item():
            raise RuntimeError(f"{symbol} left its counter at {left}, and the next launch needs 0")

    def _write_params(self, address: int, tensors: tuple[torch.Tensor | None, ...]) -> None:
        ctypes.memmove(address, self._params, len(self._params))
        for offset, index in self._pointer_slots:
            pointer, tensor = ctypes.c_uint64.from_address(address + offset), tensors[index]
            pointer.value = 0 if tensor is None else pointer.value + tensor.data_ptr()


@functools.cache
def _load_machine() -> Callable[[MachineLaunch], bytes | None]:
    # Global, because kernels are not linked against it: they find its functions when loaded.
    run = ctypes.CDLL(str(build_machine()), ctypes.RTLD_GLOBAL).fa_emulate
    run.argtypes, run.restype = [ctypes.POINTER(MachineLaunch)], ctypes.c_char_p
    return run


@functools.cache
def _load_kernel(source: KernelSource) -> tuple[Path, int]:
    """A kernel's library, and the address of its entry."""
    with _machine_lock:
        _load_machine()
    library = build_kernel(source)
    entry = ctypes.c_char.in_dll(ctypes.CDLL(str(library)), source.symbol)
    return library, ctypes.addressof(entry)
