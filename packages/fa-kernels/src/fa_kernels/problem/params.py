"""The kernels' argument structs, read from csrc/. Each generated source asserts their layout."""

from ctypes import Structure, c_float, c_int32, c_int64, c_uint32, c_void_p
from typing import Any

from fa_kernels import features
from fa_kernels.compiler.headers import CSRC
from fa_kernels.compiler.structs import StructReader
from fa_kernels.programs.program import CAPTURED
from fa_kernels.runtime.launch import TensorMap

# The fields of Problem that point to int32 tables, named as the arguments that they come from.
TABLES = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "seqused_q",
    "seqused_k",
    "cache_seqlens",
    "cache_batch_idx",
    "cache_leftpad",
    "block_table",
)
# The lists of a program's BlockMask.
BLOCK_MASK = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
PROGRAM_TENSORS = (*CAPTURED, *BLOCK_MASK)
PARTIALS = ("partial_o", "partial_lse")
BACKWARD_TENSORS = ("d_o", "d_q", "d_k", "d_v", "d_lse", "sink_terms")
BACKWARD_BUFFERS = (
    "d_sinks",
    "stats",
    "stat_terms",
    "dq_sums",
    "dq_semaphores",
    "dkv_sums",
    "dkv_semaphores",
)

_CPP_TYPES = {c_float: "float", c_int32: "int", c_uint32: "unsigned", c_int64: "long long"}
_CPP_TYPES[c_uint32 * 8] = "struct { unsigned bits[8]; }"
_CPP_POINTERS = {"float32": "const float*", "int32": "const int*", "int64": "const long long*"}
_TENSORS = features.TENSORS.values()
# FeatureParams, from which Problem derives: each field's name, and its types here and in C++.
FEATURE_FIELDS: list[tuple[str, Any, str]] = [
    *((tensor.name, c_void_p, _CPP_POINTERS[tensor.dtype]) for tensor in _TENSORS),
    *((name, c_int64, "long long") for tensor in _TENSORS for name in tensor.strides.values()),
    *((p.name, p.ctype, _CPP_TYPES[p.ctype]) for f in features.FEATURES for p in f.params),
]


class FeatureParams(Structure):
    _fields_ = [(name, ctype) for name, ctype, _ in FEATURE_FIELDS]


_read = StructReader(CSRC, {"FeatureParams": FeatureParams, "ptx::TensorMap": TensorMap}).read

Problem: Any = _read("attention/problem.cuh", "Problem")
RowMap: Any = _read("arch/sm90/row_map.cuh", "RowMap")
Schedule: Any = _read("kernels/forward/schedule.cuh", "Schedule")
PortableForwardParams: Any = _read("kernels/forward/portable/params.cuh", "Params")
HopperForwardParams: Any = _read("kernels/forward/hopper/params.cuh", "Params")
BackwardParams: Any = _read("kernels/backward/params.cuh", "Params")
HopperBackwardParams: Any = _read("kernels/backward/hopper/pipeline.cuh", "MappedParams")
DqParams: Any = _read("kernels/backward/hopper/dq_kernel.cuh", "DqParams")
AppendToCacheParams: Any = _read("kernels/auxiliary/append_to_cache.cuh", "AppendToCacheParams")
MergeSplitsParams: Any = _read("kernels/auxiliary/merge_splits.cuh", "MergeSplitsParams")
PlanBatchParams: Any = _read("kernels/auxiliary/plan_batch.cuh", "PlanBatchParams")
QuantizeParams: Any = _read("kernels/auxiliary/quantize.cuh", "QuantizeParams")
StartRaggedParams: Any = _read("kernels/auxiliary/start_ragged.cuh", "StartRaggedParams")
TransposeValuesParams: Any = _read(
    "kernels/auxiliary/transpose_values.cuh", "TransposeValuesParams"
)
Cells: Any = _read("kernels/masks/cells.cuh", "Cells")
EvaluateCellsParams: Any = _read("kernels/masks/evaluate_cells.cuh", "Params")
ListBlocksParams: Any = _read("kernels/masks/list_blocks.cuh", "Params")
PackMaskParams: Any = _read("kernels/masks/pack_mask.cuh", "Params")
ReadBlockMaskParams: Any = _read("kernels/masks/read_block_mask.cuh", "Params")

PROGRAM_WORDS = len(Problem().program_words)
