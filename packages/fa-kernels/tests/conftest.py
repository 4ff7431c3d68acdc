"""Places to run a kernel. One test serves the emulator and the GPU by asking for a `target`.

To choose among them: `@pytest.mark.parametrize("target", ["sm_80", GPU], indirect=True)`, where
`GPU = pytest.param("gpu", marks=pytest.mark.gpu)`.
"""

import contextlib
import dataclasses
import zlib

import pytest

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@dataclasses.dataclass(frozen=True)
class Target:
    device: str  # where to put the tensors
    arch: str
    emulation: object = None  # what emulate() yields; None on a GPU


@contextlib.contextmanager
def _enter(request):
    from fa_kernels.emulator.backend import emulate
    from fa_kernels.runtime.cuda import cuda_backend

    if request.param == "gpu":
        yield Target("cuda", cuda_backend(0).arch)
    else:
        # Each test gets its own order of warps, and the same one on every run.
        with emulate(request.param, seed=zlib.crc32(request.node.name.encode())) as emulation:
            yield Target("cpu", emulation.arch, emulation)


@pytest.fixture(params=["sm_80", "sm_90a", GPU])
def target(request):
    """Emulated sm_80, emulated sm_90a, and the GPU."""
    with _enter(request) as place:
        yield place


@pytest.fixture(params=["sm_80", GPU])
def portable_target(request):
    """For kernels that are the same on every architecture."""
    with _enter(request) as place:
        yield place


@pytest.fixture(params=["sm_90a", GPU])
def hopper_target(request):
    with _enter(request) as place:
        if place.arch != "sm_90a":
            pytest.skip("needs a Hopper GPU")
        yield place
