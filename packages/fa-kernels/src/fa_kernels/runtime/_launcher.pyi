from collections.abc import Callable, Sequence

import torch

from fa_kernels.runtime.launch import TensorMapSpec

class Device:
    def __init__(self, index: int, driver_library: str) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def major(self) -> int: ...
    @property
    def minor(self) -> int: ...
    @property
    def sm_count(self) -> int: ...
    @property
    def max_shared_bytes(self) -> int: ...

class Anchor:
    def __init__(self, device: Device) -> None: ...
    @property
    def address(self) -> int: ...
    def encode_tensor_map(self, spec: TensorMapSpec) -> bytes: ...

class Counters:
    def __init__(self, device: Device) -> None: ...

class Kernel:
    def __init__(
        self, device: Device, cubin: bytes, symbol: str, threads: int, shared_bytes: int
    ) -> None: ...

class PreparedLaunch:
    def __init__(
        self,
        kernel: Kernel,
        blocks: int,
        cluster_size: int,
        params: bytes,
        pointers: Sequence[tuple[int, int]],
        counter_offset: int | None,
        counters: Counters,
        current_stream: Callable[[], int],
    ) -> None: ...
    def __call__(self, *tensors: torch.Tensor | None) -> None: ...
