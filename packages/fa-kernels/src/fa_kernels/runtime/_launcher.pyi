from collections.abc import Callable, Sequence
from typing import Any

from fa_kernels.runtime.launch import Buffer, Launch, PlacedSlot, TensorMapSpec

def describe(tensors: dict[str, Any], axis: int, step: int) -> tuple[object, object, object]: ...

class Anchor:
    address: int
    def encode_tensor_map(self, spec: TensorMapSpec) -> bytes: ...

class Kernel: ...

class BoundKernel:
    def __init__(
        self, kernel: Kernel, slots: Sequence[PlacedSlot], counter_offset: int | None
    ) -> None: ...

class Launcher:
    anchor: Anchor
    uses_scratch: bool
    def __init__(
        self, index: int, library: str, stream: Callable[[], int], allocate: Callable[[int], Any]
    ) -> None: ...
    def load(self, cubin: bytes, symbol: str, threads: int, shared_bytes: int) -> Kernel: ...
    def run(
        self, launches: list[Launch], arguments: dict[str, Any], workspace: dict[str, Buffer], /
    ) -> None: ...
