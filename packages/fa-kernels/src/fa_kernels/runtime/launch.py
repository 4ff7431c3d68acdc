"""Describes a kernel launch without addresses, so that one description serves many calls."""

import ctypes
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from fa_kernels.compiler.source import KernelSource, leaf_fields

# The ctypes type of a params field that holds a tensor map. C++ aligns it to 64 bytes, which
# ctypes cannot express: put such fields first, and pad what lies between them.
TensorMap = ctypes.c_uint8 * 128


@dataclasses.dataclass(frozen=True)
class TensorMapSpec:
    """How TMA sees memory. Its four dimensions go from the contiguous one outwards.

    Every map starts at the device's anchor; row_map.cuh says why, and how it gets from
    there to a tensor.
    """

    element_bytes: int
    dims: tuple[int, int, int, int]
    strides_bytes: tuple[int, int, int]  # of every dimension but the innermost
    box: tuple[int, int, int, int]
    swizzle_bytes: Literal[0, 32, 64, 128] = 128

    def __post_init__(self) -> None:
        """Apply the driver's rules here, by name, and for the emulator too."""
        row_bytes, strides = self.box[0] * self.element_bytes, self.strides_bytes
        for rule, holds in {
            "sizes from 1 to 2^32": all(1 <= size <= 2**32 for size in self.dims),
            "box sizes from 1 to 256": all(1 <= size <= 256 for size in self.box),
            "strides from 0 to 2^40": all(0 <= stride < 2**40 for stride in strides),
            "multiples of 16 bytes": not any(n % 16 for n in (*strides, row_bytes)),
            "a box row no wider than its swizzle": row_bytes <= (self.swizzle_bytes or row_bytes),
        }.items():
            if not holds:
                raise ValueError(f"A tensor map needs {rule}; got {self}")


@dataclasses.dataclass(frozen=True)
class Target:
    """The GPU to plan for. It need not be present."""

    arch: str
    name: str
    sm_count: int


class Slot(NamedTuple):
    """A field of a kernel's params, such as "out.data", to which each call adds something.

    That is the address of the tensor called `argument`, or its value if it is an integer. An empty
    tensor has the anchor's address, because a null pointer says that a call lacks the tensor.
    """

    path: str
    argument: str
    axis: int = -1  # add this axis's stride instead; 0 if the axis is never stepped along
    scale: int = 1  # times this
    from_anchor: bool = False  # count the address from the base of the tensor maps
    tensor_map: Callable[[int], TensorMapSpec] | None = None  # the field gets this of the stride


# The field's offset and bytes, the argument, the axis, a factor, an addend and a map's encoder.
PlacedSlot = tuple[int, int, str, int, int, int, Callable[[int], bytes] | None]


@dataclasses.dataclass(frozen=True, eq=False)
class BoundKernel:
    """A kernel, and where a call's arguments go in its params. It knows no length.

    `counter` names a field for the address of a 32-bit zero which no other running kernel uses.
    The kernel must leave it at zero.
    """

    backend: Any  # a `Backend`, or a `Target` if the kernel will never run
    source: KernelSource
    params_type: type[ctypes.Structure]
    slots: Sequence[Slot] = ()
    counter: str | None = None

    @functools.cached_property
    def loaded(self) -> Any:
        """What the backend runs. The first use compiles the kernel."""
        source, backend = self.source, self.backend
        if source.shared_bytes > backend.max_shared_bytes:
            raise ValueError(
                f"{source.symbol} needs {source.shared_bytes} bytes of shared memory, and "
                f"{backend.name} has {backend.max_shared_bytes}. Choose smaller tiles."
            )
        return backend.load(self)

    def placed_slots(
        self, anchor: int, encode: Callable[[TensorMapSpec], bytes]
    ) -> list[PlacedSlot]:
        def place(slot: Slot) -> PlacedSlot:
            spec, addend = slot.tensor_map, -anchor if slot.from_anchor else 0
            encoder = None if spec is None else lambda stride: encode(spec(stride))
            path, _, word = slot.path.rstrip("]").partition("[")  # an array's entries are 64 bits
            field = leaf_fields(self.params_type)[path]
            field = (field[0] + 8 * int(word), 8) if word else field
            return *field, sys.intern(slot.argument), slot.axis, slot.scale, addend, encoder

        return [place(slot) for slot in self.slots]

    def counter_offset(self) -> int | None:
        return None if self.counter is None else leaf_fields(self.params_type)[self.counter][0]


@dataclasses.dataclass(slots=True, eq=False)
class Launch:
    """A bound kernel with its grid, and with params that lack only what its slots add.

    A launch of no blocks does nothing. With a `cluster_size` of 2, CTAs 2n and 2n + 1 are a
    cluster (sm_90). With `starts_early` it may start before the previous launch has ended, and the
    kernel itself must wait for that (sm_90).
    """

    kernel: BoundKernel
    params: ctypes.Structure
    blocks: int
    cluster_size: int = 1
    uses_counter: bool = False
    starts_early: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.blocks < 2**31:
            raise ValueError(f"A launch has at most 2^31 - 1 blocks; got {self.blocks}")
        if self.cluster_size not in (1, 2) or self.blocks % self.cluster_size:
            raise ValueError(
                f"cluster_size must be 1 or 2 and divide {self.blocks} blocks; "
                f"got {self.cluster_size}"
            )


class Buffer(NamedTuple):
    """Contiguous workspace, which lasts for one call's launches."""

    shape: tuple[int, ...]
    dtype: Any  # torch's
    zeroed: bool = False
