"""The hot path: look up a call's prepared plan, allocate its buffers and launch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fa_kernels.planning.call import Call, Options
from fa_kernels.planning.plan import Planner, Target
from fa_kernels.planning.tensors import ALIGNMENT_BYTES, Buffer, TensorSpec, TensorTable
from fa_kernels.runtime.backend import Backend, backend_for

MAX_PLANS = 1024

Tensors = dict[str, torch.Tensor]


class PreparedPlan:
    def __init__(self, planner: Planner, backend: Backend, call: Call) -> None:
        launches = planner(call, Target(backend.arch, backend.name, backend.sm_count))
        self._launches = [backend.prepare(launch) for launch in launches]
        self._table = call.tensors
        self._allocators = [(b.name, _allocator(b, call.tensors)) for b in call.tensors.buffers]

    def run(self, given: Tensors) -> Tensors:
        """Returns the tensors that the launches worked on, buffers included."""
        table = self._table
        tensors = given.copy()
        for name in table.copied:
            tensors[name] = given[name].clone(memory_format=torch.contiguous_format)
        for name, allocate in self._allocators:
            tensors[name] = allocate(tensors["q"])
        for launch in self._launches:
            launch(*tensors.values())
        for name in table.copied_back:
            given[name].copy_(tensors[name])
        return tensors


def _allocator(buffer: Buffer, table: TensorTable) -> Callable[[torch.Tensor], torch.Tensor]:
    """Makes the buffer, given q. Parsing a shape, a type and a device takes a microsecond."""
    q = table["q"]
    if table[buffer.name]._replace(name="q") == q and not buffer.zeroed:
        return torch.empty_like
    allocate = torch.zeros if buffer.zeroed else torch.empty
    return lambda _: allocate(*buffer.shape, dtype=buffer.dtype, device=q.device)


def prepare(planner: Planner, tensors: Tensors, options: Options) -> PreparedPlan:
    """The first call with these shapes, strides and options checks them, and may compile."""
    # Plain tuples in TensorSpec's order: building the records would cost a microsecond more.
    specs = [
        (name, t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT_BYTES)
        for name, t in tensors.items()
    ]
    # A GPU's backend follows from the device in the specs. That of the CPU comes and goes.
    q = tensors["q"]
    return _prepare(planner, None if q.is_cuda else backend_for(q.device), options, *specs)


def execute(planner: Planner, tensors: Tensors, options: Options) -> Tensors:
    return prepare(planner, tensors, options).run(tensors)


@functools.lru_cache(MAX_PLANS)
def _prepare(
    planner: Planner, backend: Backend | None, options: Options, *specs: tuple[Any, ...]
) -> PreparedPlan:
    table = TensorTable(TensorSpec(name, tuple(shape), *rest) for name, shape, *rest in specs)
    return PreparedPlan(planner, backend or backend_for(table["q"].device), Call(table, options))
