"""Stretches a plan over neighbouring numbers of keys, so that a growing cache is seldom sized.

Nothing is assumed about the planners. The plans for both ends of the range are made, and must be
the same but for `problem.seq_k`, to which each call then adds its own number.
"""

import functools
from dataclasses import fields, replace
from typing import Any

import torch

from fa_configs.model import round_up
from fa_kernels.compiler.source import leaf_fields
from fa_kernels.planning.planner import KEY_STEP, Plan
from fa_kernels.planning.shapes import Tensors
from fa_kernels.problem.options import Options
from fa_kernels.runtime.launch import BoundKernel, Launch, Slot

_LAUNCH_FIELDS = {field.name for field in fields(Launch)} - {"params"}
_PLAN_FIELDS = {field.name for field in fields(Plan)} - {"launches", "sizes", "cache_room"}


def key_axis(options: Options) -> int:
    """Of k and v."""
    return -2 if options.heads_first else -3


def stretch(plan: Plan, tensors: Tensors, options: Options) -> Plan | None:
    """For every length that rounds up to the same multiple of `KEY_STEP`, if one plan will do."""
    if plan.planner.has_tables or options.cache_length is not None:
        return None
    axis = key_axis(options)
    most = round_up(tensors["k"].shape[axis], KEY_STEP)
    stretched = _without_keys(plan, tensors["k"].shape[axis])
    for keys in (max(most - KEY_STEP + 1, 2), most):  # 0 and 1 are other kinds of call
        resized = {name: _resized(tensors[name], axis, keys) for name in "kv"}
        try:
            other = plan.planner.plan(tensors | resized, options)
        except ValueError:  # some other tensor has an axis of keys, say
            return None
        if _facts(_without_keys(other, keys)) != _facts(stretched):
            return None
    return stretched


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    shape = list(tensor.shape)
    shape[axis] = size
    return torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _without_keys(plan: Plan, keys: int) -> Plan:
    def subtract(launch: Launch) -> Launch:
        kernel, offsets = _adding_keys(launch.kernel)
        params = type(launch.params).from_buffer_copy(launch.params)
        words = memoryview(params).cast("B").cast("i")
        for offset in offsets:
            words[offset // words.itemsize] -= keys
        return replace(launch, kernel=kernel, params=params)

    return replace(plan, launches=list(map(subtract, plan.launches)), adds_keys=True)


@functools.lru_cache(256)
def _adding_keys(kernel: BoundKernel) -> tuple[BoundKernel, list[int]]:
    leaves = leaf_fields(kernel.params_type).items()
    offsets = {path: offset for path, (offset, _) in leaves if path.endswith("problem.seq_k")}
    slots = [*kernel.slots, *(Slot(path, "keys") for path in offsets)]
    return replace(kernel, slots=slots), list(offsets.values())


def _facts(plan: Plan) -> list[Any]:
    launches = [
        [bytes(launch.params), *(getattr(launch, name) for name in _LAUNCH_FIELDS)]
        for launch in plan.launches
    ]
    return [launches, *(getattr(plan, name) for name in _PLAN_FIELDS)]
