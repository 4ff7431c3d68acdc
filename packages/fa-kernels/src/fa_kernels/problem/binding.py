"""Notes which fields of a kernel's params stand for which of a call's tensors."""

import ctypes

from fa_configs.config import PANEL_BYTES
from fa_kernels import features
from fa_kernels.compiler.source import KernelSource
from fa_kernels.problem.call import Call
from fa_kernels.problem.params import BACKWARD_BUFFERS, BACKWARD_TENSORS, TABLES
from fa_kernels.runtime.launch import BoundKernel, Slot, TensorMapSpec

# The stride of a TensorRef or a RowMap that each axis goes to.
ROLES = {
    **dict.fromkeys(("batch", "cache_batch", "pages"), "batch"),
    **dict.fromkeys(("seq_q", "seq_k", "seq_new", "page_size"), "row"),
    **dict.fromkeys(("heads", "kv_heads"), "head"),
}


class Binding:
    """Fields are named by paths such as "problem.q". A tensor that the call lacks stays null."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._slots: list[Slot] = []

    def kernel(
        self, source: KernelSource, params: type[ctypes.Structure], counter: str | None = None
    ) -> BoundKernel:
        return BoundKernel(self._call.target, source, params, self._slots, counter)

    def pointer(self, path: str, name: str) -> None:
        if name in self._call.axes:
            self._slots.append(Slot(path, name))

    def stride(self, path: str, name: str, axis: str, scale: int = 1) -> None:
        if axis in (axes := self._call.axes.get(name, ())):
            self._slots.append(Slot(path, name, axes.index(axis), scale))

    def rows(self, path: str, name: str) -> None:
        """A TensorRef."""
        self.pointer(f"{path}.data", name)
        for axis, role in ROLES.items():
            self.stride(f"{path}.{role}_stride", name, axis)

    def row_map(self, path: str, name: str, box_rows: int, rows_are_heads: bool = False) -> None:
        """A RowMap; row_map.cuh explains its four axes."""
        call = self._call
        dtype, axes = call.dtypes[name], call.axes[name]
        columns = {"d_head": call.d_head, "d_value": call.d_value}[axes[-1]]
        panel_columns = PANEL_BYTES // dtype.itemsize

        def spec(row_bytes: int) -> TensorMapSpec:
            dims, box = (columns, box_rows, 2**30, 2**30), (panel_columns, box_rows, 1, 1)
            return TensorMapSpec(dtype.itemsize, dims, (row_bytes, 16, 2**34), box)

        swap = {"row": "head", "head": "row"} if rows_are_heads else {}
        roles = {axis: swap.get(role, role) for axis, role in ROLES.items()}
        for axis, role in roles.items():
            self.stride(f"{path}.{role}_bytes", name, axis, dtype.itemsize)
        rows = [roles.get(axis) for axis in axes].index("row")
        self._slots += [
            Slot(f"{path}.origin", name, from_anchor=True),
            Slot(f"{path}.map", name, rows, dtype.itemsize, tensor_map=spec),
        ]

    def problem(self, path: str = "problem", *, q: str = "q") -> None:
        """A Problem. `q` names a tensor that takes the place of the call's."""
        for field, name in (("q", q), ("k", "k"), ("v", "v"), ("o", "o"), ("lse", "lse")):
            self.rows(f"{path}.{field}", name)
        for name in (*TABLES, *features.TENSORS):
            checked = f"checked_{name}"  # as the kernel that starts a ragged batch leaves it
            self.pointer(f"{path}.{name}", checked if checked in self._call.axes else name)
        if self._call.traits.kv_cache:
            self.pointer(f"{path}.cache_seqlens", "seqused_k")
        self.stride(f"{path}.block_table_stride", "block_table", "batch")
        for tensor in features.TENSORS.values():
            for axis, field in tensor.strides.items():
                self.stride(f"{path}.{field}", tensor.name, axis)
        self.block_lists(f"{path}.lists")
        for word, name in self._call.program_words.items():
            self.pointer(f"{path}.program_words[{word}]", name)
        if self._call.options.cache_length is not None:
            self._slots.append(Slot(f"{path}.seq_k", "cache_length"))

    def block_lists(self, path: str) -> None:
        for name in ("of_tiles", "of_blocks"):
            self.rows(f"{path}.{name}", name)

    def backward_params(self, within: str = "") -> None:
        self.problem(f"{within}problem")
        for name in BACKWARD_TENSORS:
            self.rows(within + name, name)
        for name in BACKWARD_BUFFERS:
            self.pointer(within + name, name)
        self.pointer(f"{within}slab.data", "slab")
