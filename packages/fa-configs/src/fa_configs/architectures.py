"""The GPU architectures that kernels compile for, and what one SM of each holds."""

from dataclasses import dataclass

KIB = 1024
WARP_SIZE = 32
RESERVED_SHARED_BYTES = KIB  # what the driver keeps of shared memory for each block


@dataclass(frozen=True)
class Architecture:
    name: str
    capability: tuple[int, int]
    shared_bytes_per_sm: int
    max_threads_per_sm: int
    max_blocks_per_sm: int
    registers_per_sm: int = 64 * KIB

    @property
    def max_shared_bytes(self) -> int:
        """The most shared memory that one block can ask for."""
        return self.shared_bytes_per_sm - RESERVED_SHARED_BYTES


HOPPER = "sm_90a"
ARCHITECTURES = {
    arch.name: arch
    for arch in (
        Architecture("sm_80", (8, 0), 164 * KIB, 2048, 32),
        Architecture("sm_86", (8, 6), 100 * KIB, 1536, 16),
        Architecture("sm_89", (8, 9), 100 * KIB, 1536, 24),
        Architecture(HOPPER, (9, 0), 228 * KIB, 2048, 32),
        Architecture("sm_100", (10, 0), 228 * KIB, 2048, 32),
        Architecture("sm_120", (12, 0), 100 * KIB, 1536, 24),
    )
}
MAX_SHARED_BYTES = max(arch.max_shared_bytes for arch in ARCHITECTURES.values())


def get_architecture(name: str) -> Architecture:
    """Looks an architecture up by name; `sm_90` is the same hardware as `sm_90a`."""
    arch = ARCHITECTURES.get(HOPPER if name == "sm_90" else name)
    if arch is None:
        raise ValueError(f"unknown architecture {name!r}: use one of {', '.join(ARCHITECTURES)}")
    return arch


def architecture_for(major: int, minor: int) -> Architecture:
    """The newest architecture whose cubins run on a GPU of this compute capability."""
    for arch in reversed(ARCHITECTURES.values()):
        if (major, 0) <= arch.capability <= (major, minor):
            return arch
    raise ValueError(
        f"compute capability {major}.{minor} is not supported: "
        f"the kernels are built for {', '.join(ARCHITECTURES)}"
    )
