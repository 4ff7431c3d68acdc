"""The backend for a real GPU."""

import functools
from typing import TYPE_CHECKING

import torch

from fa_kernels.compiler.compile import compile_kernel
from fa_kernels.compiler.source import KernelSource
from fa_kernels.runtime.launch import Launch

if TYPE_CHECKING:
    from fa_kernels.runtime import _launcher

# Newest first. A cubin also runs on later minor versions of its compute capability.
_ARCHITECTURES = {
    (12, 0): "sm_120",
    (10, 0): "sm_100",
    (9, 0): "sm_90a",
    (8, 9): "sm_89",
    (8, 6): "sm_86",
    (8, 0): "sm_80",
}


def architecture_for(name: str, major: int, minor: int) -> str:
    for capability, arch in _ARCHITECTURES.items():
        if capability[0] == major and capability[1] <= minor:
            return arch
    raise RuntimeError(
        f"{name} has compute capability {major}.{minor}, and the kernels need 8.x, 9.0, 10.x or "
        "12.x (Ampere or newer). Use another GPU, or check a kernel on CPU tensors inside "
        '`with fa_kernels.emulate("sm_80"):`.'
    )


class CudaBackend:
    def __init__(self, index: int) -> None:
        # Imported here so that the emulator and the compiler also work from an unbuilt checkout.
        from fa_kernels.runtime import _launcher

        self._launcher = _launcher
        self._device = _launcher.Device(index)
        self._index = index
        self._kernels: dict[KernelSource, _launcher.Kernel] = {}
        self.name = self._device.name
        self.arch = architecture_for(self.name, *self._device.capability)
        self.sm_count = self._device.sm_count
        self.max_shared_bytes = self._device.max_shared_bytes

    def prepare(self, launch: Launch) -> "_launcher.PreparedLaunch":
        return self._launcher.PreparedLaunch(
            self._load(launch.source),
            launch.blocks,
            bytes(launch.params),
            launch.pointer_slots(),
            launch.tensor_map_slots(),
            # torch.cuda.current_stream builds a Python object, which costs more than our launch.
            functools.partial(torch._C._cuda_getCurrentRawStream, self._index),
        )

    def _load(self, source: KernelSource) -> "_launcher.Kernel":
        if source not in self._kernels:
            if source.shared_bytes > self.max_shared_bytes:
                raise ValueError(
                    f"{source.symbol} needs {source.shared_bytes} bytes of shared memory, and "
                    f"{self.name} has {self.max_shared_bytes}. Choose smaller tiles."
                )
            cubin = compile_kernel(source, self.arch).cubin
            self._kernels[source] = self._launcher.Kernel(
                self._device, cubin, source.symbol, source.threads, source.shared_bytes
            )
        return self._kernels[source]


@functools.cache
def cuda_backend(index: int) -> CudaBackend:
    return CudaBackend(index)
