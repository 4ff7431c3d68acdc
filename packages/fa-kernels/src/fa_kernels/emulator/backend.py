"""`emulate()`, and the backend that it installs for CPU tensors."""

import contextlib
import ctypes
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fa_configs.architectures import HOPPER, get_architecture
from fa_kernels.compiler.source import KernelSource
from fa_kernels.emulator.abi import MachineLaunch, Region, fill_slots, region_of
from fa_kernels.emulator.faults import fault_from
from fa_kernels.emulator.host_compiler import build_kernel, build_machine
from fa_kernels.runtime.backend import cpu_backend
from fa_kernels.runtime.launch import BoundKernel, Buffer, Launch

_MAX_SM_COUNT = 256
_PARAMS_ALIGNMENT = 128
_UNWRITTEN_BYTE = 0xFF  # NaN in every floating-point type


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

    def load(self, kernel: BoundKernel) -> tuple[Path, int]:
        return _load_kernel(kernel.source)

    def run(
        self, launches: list[Launch], arguments: dict[str, Any], workspace: dict[str, Buffer]
    ) -> None:
        """Each buffer is a tensor of its own, so that no kernel can stray into the next."""
        if not _emulations:
            raise RuntimeError("CPU tensors can be used only inside `with fa_kernels.emulate():`.")
        for name, (shape, dtype, zeroed) in workspace.items():
            arguments[name] = torch.empty(shape, dtype=dtype, device="cpu")
            arguments[name].untyped_storage().fill_(0 if zeroed else _UNWRITTEN_BYTE)
        for launch in launches:
            self.run_one(launch, arguments)

    def run_one(self, launch: Launch, arguments: dict[str, Any]) -> None:
        kernel, emulation = launch.kernel, _emulations[-1]
        symbol, (library, entry) = kernel.source.symbol, kernel.loaded
        tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
        if any(tensor.device.type != "cpu" for tensor in tensors):
            raise ValueError("The emulator takes only CPU tensors.")
        if launch.cluster_size > self.sm_count:
            raise ValueError(f"{symbol} runs in clusters, so sm_count must be at least 2.")
        size = ctypes.sizeof(launch.params)
        buffer = ctypes.create_string_buffer(size + 2 * _PARAMS_ALIGNMENT)
        params = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % _PARAMS_ALIGNMENT
        ctypes.memmove(params, bytes(launch.params), size)
        fill_slots(params, kernel, arguments)
        counter = torch.zeros(1, dtype=torch.int32, device="cpu")
        if launch.uses_counter and (offset := kernel.counter_offset()) is not None:
            ctypes.c_uint64.from_address(params + offset).value = counter.data_ptr()
            tensors.append(counter)
        regions = (Region * len(tensors))(*map(region_of, tensors))
        machine = MachineLaunch(
            kernel=entry,
            params=params,
            params_bytes=size,
            regions=ctypes.addressof(regions),
            region_count=len(tensors),
            blocks=launch.blocks,
            cluster_size=launch.cluster_size,
            sm_count=self.sm_count,
            is_hopper=self.arch == HOPPER,
            seed=emulation.seed << 32 | emulation.launches,
        )
        with _machine_lock:
            report = _load_machine()(machine)
            emulation.launches += 1
            for total, _ in machine.counters._fields_:
                vars(emulation)[total] += getattr(machine.counters, total)
        if report is not None:
            raise fault_from(report.decode(), symbol, library, emulation.seed)
        if left := counter.item():
            raise RuntimeError(f"{symbol} left its counter at {left}, and the next launch needs 0")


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
