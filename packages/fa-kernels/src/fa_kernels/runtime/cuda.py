"""The backend for a real GPU."""

import functools
from typing import Any

import torch

from fa_configs.architectures import get_architecture
from fa_kernels.compiler.compile import architecture_to_compile, compile_kernel
from fa_kernels.compiler.source import KernelSource
from fa_kernels.runtime import torch_internals
from fa_kernels.runtime.launch import BoundKernel

# For workspace. It comes from the same allocator as a tensor, and skips the dispatcher.
_new_storage = torch.UntypedStorage


def architecture_of(name: str, major: int, minor: int) -> str:
    try:
        return architecture_to_compile(major, minor)
    except ValueError as error:
        raise RuntimeError(
            f"{name}: {error}. Use an Ampere or newer GPU, or check a kernel on CPU tensors inside "
            '`with fa_kernels.emulate("sm_80"):`.'
        ) from None


class CudaBackend:
    def __init__(self, index: int, driver_library: str = "libcuda.so.1") -> None:
        # Imported here so that the emulator and the compiler also work from an unbuilt checkout.
        from fa_kernels.runtime import _launcher

        stream, device = torch_internals.current_stream_getter(index), torch.device("cuda", index)
        self.launcher = _launcher.Launcher(
            index, driver_library, stream, lambda n: _new_storage(n, device=device)
        )
        self._anchor, self.run = self.launcher.anchor, self.launcher.run
        self._bind, self._kernel = _launcher.BoundKernel, functools.cache(self._load)
        gpu = torch.cuda.get_device_properties(index)
        self.name, self.arch = gpu.name, architecture_of(gpu.name, gpu.major, gpu.minor)
        self.sm_count = gpu.multi_processor_count
        self.max_shared_bytes = get_architecture(self.arch).max_shared_bytes

    def load(self, kernel: BoundKernel) -> Any:
        slots = kernel.placed_slots(self._anchor.address, self._anchor.encode_tensor_map)
        return self._bind(self._kernel(kernel.source), slots, kernel.counter_offset())

    def _load(self, source: KernelSource) -> Any:
        cubin = compile_kernel(source, self.arch).cubin
        return self.launcher.load(cubin, source.symbol, source.threads, source.shared_bytes)


@functools.cache
def cuda_backend(index: int) -> CudaBackend:
    return CudaBackend(index)
