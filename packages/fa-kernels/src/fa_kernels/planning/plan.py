"""What planning starts from and what it ends in."""

from collections.abc import Callable
from dataclasses import dataclass

from fa_kernels.planning.call import Call
from fa_kernels.runtime.launch import Launch


@dataclass(frozen=True)
class Target:
    """The GPU to plan for. It need not be present."""

    arch: str
    name: str
    sm_count: int


# Checks the call, adds the buffers and copies that it needs to `call.tensors`, and returns the
# launches in order.
Planner = Callable[[Call, Target], list[Launch]]
