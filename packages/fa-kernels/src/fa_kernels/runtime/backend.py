"""Chooses what runs a launch: a GPU, or inside `emulate()` the emulator."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import torch

from fa_kernels.runtime.cuda import cuda_backend
from fa_kernels.runtime.launch import Launch


class PreparedLaunch(Protocol):
    def __call__(self, *tensors: torch.Tensor | None) -> None: ...


class Backend(Protocol):
    """A device that runs kernels. It is hashable, so that plans can be cached per backend."""

    @property
    def arch(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def sm_count(self) -> int: ...

    @property
    def max_shared_bytes(self) -> int: ...

    def __hash__(self) -> int: ...

    def prepare(self, launch: Launch) -> PreparedLaunch:
        """Do everything that does not depend on addresses, compiling included."""


# Process-wide and not per thread: autograd and data loaders call from threads of their own.
_cpu_backends: list[Backend] = []


@contextlib.contextmanager
def cpu_backend(backend: Backend) -> Iterator[None]:
    """Send CPU tensors to `backend` inside this block. CUDA tensors still go to their GPU."""
    _cpu_backends.insert(0, backend)
    try:
        yield
    finally:
        _cpu_backends.remove(backend)


def backend_for(device: torch.device) -> Backend:
    kind = device.type
    if kind == "cuda":
        return cuda_backend(torch.cuda.current_device() if device.index is None else device.index)
    if kind == "cpu" and _cpu_backends:
        return _cpu_backends[0]
    raise ValueError(
        f"The tensors are on the device '{device}', but the kernels need an NVIDIA GPU. Move them "
        'to "cuda", or check a kernel on CPU tensors inside `with fa_kernels.emulate("sm_90a"):`.'
    )
