"""Plans a call's program: its code, its tensors, and the kernels that list its blocks."""

import ctypes
import functools
import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fa_configs.architectures import HOPPER, WARP_SIZE
from fa_configs.backward import BackwardKernelConfig
from fa_configs.config import MMA_TILE, KernelConfig
from fa_configs.defaults import default_config
from fa_configs.enums import Pass
from fa_configs.model import ceil_div
from fa_configs.traits import Traits
from fa_kernels.compiler.source import KernelSource, with_definitions
from fa_kernels.families import family_of
from fa_kernels.features.feature import Sizes
from fa_kernels.planning.shapes import Tensors
from fa_kernels.problem.binding import Binding
from fa_kernels.problem.call import Call, check_index
from fa_kernels.problem.params import (
    BLOCK_MASK,
    PROGRAM_WORDS,
    Cells,
    EvaluateCellsParams,
    ListBlocksParams,
    PackMaskParams,
    Problem,
    ReadBlockMaskParams,
)
from fa_kernels.problem.source import problem_source
from fa_kernels.programs.cpp import (
    has_derivative,
    learns_from_score,
    learnt_loads,
    may_be_flat,
    words_of,
    write_program,
)
from fa_kernels.programs.expression import (
    BATCH,
    HEAD,
    INDICES,
    KEY,
    MAX_POSITION,
    QUERY,
    Node,
    nodes_of,
)
from fa_kernels.programs.program import CAPTURED, Captured, Program, read_program
from fa_kernels.programs.unrolling import ALL_COLUMNS, columns_per_trip, is_worth_packing
from fa_kernels.runtime.launch import BoundKernel, Buffer, Launch

if TYPE_CHECKING:
    from fa_kernels.planning.planner import Plan

MAX_AXES = 16  # of all captured tensors together
CELL_SIDE = 64
CTA_WARPS = 4
# As in attention/program_mask.cuh and kernels/masks/pack_mask.cuh.
MASK_SLOTS, MAX_PACKED_KEYS, PACK_WARPS_PER_FRAGMENT = 32, 128, 8
# Packing a mask takes a launch, which pays if so many heads share it, and have so many scores.
MIN_PACKED_SHARERS, MIN_PACKED_SCORES = 4, 2**26
_GRID_AXES = ("batch", "heads", "seq_q", "")  # of cells and lists, as a TensorRef reaches them


def is_matrix(tensor: Tensor) -> bool:
    """Whether attention/matrix_fragment.cuh can read its last two axes."""
    if tensor.dim() < 2 or tensor.stride(-1) != 1 or tensor.stride(-2) >= 2**29:
        return False
    steps = (
        step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1
    )
    return not any(n % 8 for n in (tensor.data_ptr() // tensor.itemsize, tensor.shape[-1], *steps))


@functools.lru_cache(1024)
def learnt_names(text: str | None) -> list[str]:
    steps = json.loads(text)[0] if text else ()
    return [CAPTURED[step[1][0]] for step in steps if step[0] == "tensor" and step[1][1]]


def program_of(text: str, tensors: Tensors) -> Program:
    captured = [tensors[name] for name in CAPTURED if name in tensors]
    if (axes := sum(tensor.dim() for tensor in captured)) > MAX_AXES:
        raise ValueError(f"the mods' tensors may have {MAX_AXES} axes in all, not {axes}")
    kinds = [Captured(str(t.dtype).removeprefix("torch."), t.dim(), is_matrix(t)) for t in captured]
    return read_program(text, kinds)


class ProgramPlanner:
    """The part of a `Planner` that serves `call.program`, in one pass."""

    def __init__(self, call: Call, tensors: Tensors, pass_: Pass) -> None:
        assert call.program is not None
        self._call, self._backward = call, pass_ is not Pass.FORWARD
        self._program = self._whole = program = call.program
        names = list(CAPTURED[: len(program.tensors)])
        if program.block_size:
            self._whole = program.within_blocks()
            names.append("cell_states")
        self._words = dict(zip(names, words_of(self._whole), strict=True))
        for name, words in self._words.items():
            call.program_words |= {words.address: name, words.gradient: f"d_{name}"}
        assert max(call.program_words, default=0) < PROGRAM_WORDS
        for name in tensors.keys() & BLOCK_MASK:
            call.add(name, _GRID_AXES[: tensors[name].dim()], torch.int32)
        if program.mask is not None:
            for name in ("cell_states", "of_tiles", "of_blocks")[: 2 + self._backward]:
                call.add(name, _GRID_AXES, None)
        self._learnt = learnt_loads(program) if self._backward else {}
        # Heads that share a KV head share its lists in the backward pass.
        has_heads = program.block_size and any(tensors[n].shape[1] > 1 for n in BLOCK_MASK[:2])
        self._merges_heads = self._backward and call.group > 1 and has_heads
        self._kernel = functools.cache(self._bind)

    @property
    def keeps_scores(self) -> bool:
        """As `kKeepsScores` in kernels/backward/score_gradient.cuh."""
        program, softcap = self._program, self._call.traits.softcap
        return bool(self._learnt) and (
            softcap or has_derivative(program) or learns_from_score(program)
        )

    def backward_config(self, default: BackwardKernelConfig) -> BackwardKernelConfig:
        is_long = self.keeps_scores or columns_per_trip(self._program.score) != ALL_COLUMNS
        return family_of(default).for_long_score(default) if is_long else default

    def default_config(self, arch: str, traits: Traits) -> KernelConfig:
        """For the forward pass. Only a BlockMask needs tiles that divide its blocks."""
        call, program = self._call, self._program
        traits = replace(traits, block_list=program.block_size is not None)
        config = default_config(arch, call.dtype, call.tile_width, traits)
        has_score, is_flat = program.score is not None, may_be_flat(program)
        return family_of(config).for_program(config, traits, has_score, is_flat)

    def compiled_into(self, source: KernelSource, config: KernelConfig | None) -> KernelSource:
        """With no `config`, the kernel follows no lists, and so must look each block up.

        That is the backward pass's first kernel, whose rows are queries, as in the forward pass.
        """
        backward = self._backward and config is not None
        return with_definitions(source, write_program(self._program_for(config), backward=backward))

    def _program_for(self, config: KernelConfig | None) -> Program:
        size = self._program.block_size
        lists_suffice = size and config and not (size[0] % config.B_r or size[1] % config.B_c)
        program = self._program if lists_suffice and not self._merges_heads else self._whole
        return replace(program, mask=None) if program.score_hides else program

    def fill(self, plan: "Plan", problem: Problem, tensors: Tensors, config: KernelConfig) -> None:
        """Completes `problem`, and adds the launches that must come before the main kernel."""
        sizes = plan.sizes
        if (most := max(sizes.batch, sizes.heads, sizes.seq_q, sizes.seq_k)) > MAX_POSITION:
            raise ValueError(f"with a mask or a mod, sizes end at {MAX_POSITION:,}, not {most:,}")
        for name in tensors.keys() & CAPTURED:
            tensor = tensors[name]
            if not tensor.numel():
                raise IndexError(f"a mod indexes an empty tensor, of shape {tuple(tensor.shape)}")
            check_index("the size of a mod's tensor", max(tensor.shape, default=0))
            if tensor.dim() and tensor.shape[-1] > 1:
                check_index("a mod's tensor's last stride", tensor.stride(-1) * tensor.itemsize)
            self._describe(problem, name, tensor)
        if self._call.options.deterministic:
            self._require_one_addend(plan, tensors)
        varies = functools.partial(_varies, tensors, self._program.score)
        problem.batch_innermost = varies(QUERY) and varies(KEY) and not varies(BATCH)
        if self._program.mask is not None:
            self._list_blocks(plan, problem, tensors, config)

    def _describe(self, problem: Problem, name: str, tensor: Tensor) -> None:
        words = self._words[name]
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            problem.program_words[words.sizes + axis] = size
            problem.program_words[words.strides + axis] = stride * tensor.itemsize

    def _require_one_addend(self, plan: "Plan", tensors: Tensors) -> None:
        sizes = plan.sizes
        lengths = dict(
            zip(INDICES, (sizes.batch, sizes.heads, sizes.seq_q, sizes.seq_k), strict=True)
        )
        for load in self._learnt:
            given = dict(zip(load.args, tensors[CAPTURED[load.value]].shape, strict=True))
            is_alone = [other.value for other in self._learnt].count(load.value) == 1
            if not is_alone or any(given.get(index, 1) < n for index, n in lengths.items()):
                raise NotImplementedError(
                    "a captured tensor's gradient is summed with atomics, so it cannot be "
                    "deterministic: expand the tensor, and index it by [batch, head, query, key]"
                )

    def _list_blocks(
        self, plan: "Plan", problem: Problem, tensors: Tensors, config: KernelConfig
    ) -> None:
        sizes, seq_q, seq_k = plan.sizes, plan.sizes.seq_q, plan.sizes.seq_k
        problem.lists.tile_queries, problem.lists.block_keys = config.B_r, config.B_c
        if size := self._program.block_size:
            batches, heads = _check_block_mask(
                tensors, sizes.batch, sizes.heads, ceil_div(seq_q, size[0])
            )
        else:
            varies = functools.partial(_varies, tensors, self._program.mask)
            batches, heads = sizes.batch if varies(BATCH) else 1, sizes.heads if varies(HEAD) else 1
            size = CELL_SIDE if varies(QUERY) else MAX_POSITION, CELL_SIDE
        shape = batches, heads, ceil_div(seq_q, size[0]), ceil_div(seq_k, size[1])
        cells = Cells(batches=batches, heads=heads, rows=shape[2], cols=shape[3])
        cells.queries, cells.keys = (min(side, MAX_POSITION) for side in size)
        plan.workspace["cell_states"] = Buffer(shape, torch.uint8)

        def launch(params: ctypes.Structure, warps: int) -> None:
            check_index("the number of blocks in the mask", warps)
            kernel, ctas = self._kernel(type(params), config), ceil_div(warps, CTA_WARPS)
            follows = isinstance(params, ListBlocksParams | PackMaskParams)
            early = follows and self._call.target.arch == HOPPER
            plan.launches.append(Launch(kernel, params, ctas, starts_early=early))

        if self._program.block_size:
            self._describe(
                problem, "cell_states", torch.empty(shape, dtype=torch.uint8, device="meta")
            )
            read = ReadBlockMaskParams(cells)
            read.partial.room = tensors["kv_indices"].shape[3]
            read.full.room = tensors.get("full_kv_indices", tensors["kv_indices"]).shape[3]
            launch(read, batches * heads * cells.rows)
        else:
            launch(EvaluateCellsParams(problem, cells), batches * heads * cells.rows * cells.cols)

        group = self._call.group if self._backward and heads > 1 else 1
        tiles, blocks = ceil_div(seq_q, config.B_r), ceil_div(seq_k, config.B_c)
        length, fragments = 2 * (blocks + 2), config.B_r // MMA_TILE
        if self._packs_mask(sizes, tensors, config, batches, heads):
            problem.mask_slots = length
            length += MASK_SLOTS * (1 + fragments * WARP_SIZE * 2)
        lists = batches, heads // group
        plan.workspace["of_tiles"] = Buffer((*lists, tiles, length), torch.int32)
        if self._backward:
            plan.workspace["of_blocks"] = Buffer((*lists, blocks, 2 * (tiles + 2)), torch.int32)
        params = ListBlocksParams(cells, problem.lists, seq_q, seq_k, group, problem.mask_slots)
        launch(params, math.prod(lists) * (tiles + blocks * self._backward))
        if problem.mask_slots:
            warps = math.prod(lists) * tiles * fragments * PACK_WARPS_PER_FRAGMENT
            launch(PackMaskParams(problem, *lists), warps)

    def _packs_mask(
        self, sizes: Sizes, tensors: Tensors, config: KernelConfig, batches: int, heads: int
    ) -> bool:
        """`batches` and `heads` have lists of their own. A mask_mod may tell more apart."""
        if self._backward or config.B_c > MAX_PACKED_KEYS:
            return False
        if not is_worth_packing(self._program_for(config).mask):
            return False
        varies = functools.partial(_varies, tensors, self._program.mask)
        if (batches < sizes.batch and varies(BATCH)) or (heads < sizes.heads and varies(HEAD)):
            return False
        stacks = sizes.batch * sizes.heads
        is_large = stacks * sizes.seq_q * sizes.seq_k >= MIN_PACKED_SCORES
        return is_large and stacks >= MIN_PACKED_SHARERS * batches * heads

    def _bind(self, params: type[ctypes.Structure], config: KernelConfig) -> BoundKernel:
        binding = Binding(self._call)
        if params is PackMaskParams:
            binding.problem()
            source = _source("pack_mask", f"PackMask<fa::Program<true>, {config.B_c}>", params)
            return binding.kernel(_with_mask_of(self._program_for(config), source), params)
        binding.rows("cells.states", "cell_states")
        if params is EvaluateCellsParams:
            binding.problem()
            finds_hidden = str(not self._program.score_hides).lower()
            kernel = f"EvaluateCells<fa::Program<true>, {finds_hidden}>"
            source = _source("evaluate_cells", kernel, params)
            return binding.kernel(_with_mask_of(self._program, source), params)
        if params is ListBlocksParams:
            binding.block_lists("lists")
            return binding.kernel(_source("list_blocks", "ListBlocks", params), params)
        fields = ("partial.counts", "partial.indices", "full.counts", "full.indices")
        for field, name in zip(fields, BLOCK_MASK, strict=True):
            binding.rows(field, name)
        return binding.kernel(_source("read_block_mask", "ReadBlockMask", params), params)


def _with_mask_of(program: Program, source: KernelSource) -> KernelSource:
    mask_only = Program(program.tensors, (), None, program.mask, None)
    return with_definitions(source, write_program(mask_only))


def _varies(tensors: Tensors, root: Node | None, index: Node) -> bool:
    """Whether an index can matter. It does not along an axis that is broadcast."""
    for node in nodes_of(root):
        for axis, arg in enumerate(node.args):
            if arg is index:
                tensor = tensors[CAPTURED[node.value]] if node.op == "load" else None
                if tensor is None or (tensor.shape[axis] > 1 and tensor.stride(axis)):
                    return True
    return root is index


def _check_block_mask(tensors: Tensors, batch: int, heads: int, rows: int) -> tuple[int, int]:
    """Returns the sizes of its first two axes."""
    shape = tuple(tensors[BLOCK_MASK[0]].shape)
    if (
        len(shape) != 3
        or shape[0] not in (1, batch)
        or shape[1] not in (1, heads)
        or shape[2] < rows
    ):
        raise ValueError(
            f"block_mask.kv_num_blocks must have the shape "
            f"({batch} or 1, {heads} or 1, {rows}), not {shape}"
        )
    for name, rank in zip(BLOCK_MASK, (3, 4, 3, 4), strict=True):
        if name in tensors and (tensors[name].shape[:3] != shape or tensors[name].dim() != rank):
            raise ValueError(
                f"block_mask.{name} has the shape {tuple(tensors[name].shape)}, "
                f"but kv_num_blocks has {shape}"
            )
    return shape[0], shape[1]


@functools.cache
def _source(name: str, kernel: str, params: type[ctypes.Structure]) -> KernelSource:
    return problem_source(
        symbol=f"fa_{name}",
        header=f"kernels/masks/{name}.cuh",
        kernel=f"fa::masks::{kernel}",
        structs={},
        params=params,
        threads=CTA_WARPS * WARP_SIZE,
        shared_bytes=0,
    )
