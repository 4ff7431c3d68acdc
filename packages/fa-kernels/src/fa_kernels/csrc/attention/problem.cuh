// What to compute, as far as it is known only at run time. Traits says at compile time which parts
// are in use; the others are never read. fa_kernels/problem/params.py reads these structs.
#pragma once

#include "tiles/basics.cuh"

namespace fa {

// A (batch, row, head, column) tensor with contiguous columns. Strides count elements. A ragged
// tensor has batch_stride 0, and the batch axis of a paged cache counts pages.
struct TensorRef {
  void* data;
  i64 batch_stride, row_stride, head_stride;

  template <class T>
  FA_DEVICE T* at(int batch, int row, int head) const {
    return static_cast<T*>(data) + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

// Which blocks a program's mask leaves to visit; attention/block_walk.cuh has a list's layout.
// Heads are query heads in the forward pass, and KV heads in the backward pass.
struct BlockLists {
  TensorRef of_tiles;   // (batch, tile of queries, head): its blocks of keys
  TensorRef of_blocks;  // (batch, block of keys, head): its tiles. Null data in the forward pass
  int tile_queries, block_keys;
};

// FeatureParams holds the params that fa_kernels/features declares, such as scale and window_left.
// It is generated, at the top of each kernel's source.
struct Problem : FeatureParams {
  TensorRef q, k, v, o;
  TensorRef lse;  // fp32, one column; null data if nobody wants it
  // split_kv: the results of split tiles, until the merge. Both are contiguous.
  float* partial_o;    // (partials, heads, d_value)
  float* partial_lse;  // (partials, heads)

  const int* cu_seqlens_q;     // varlen; as kernels/auxiliary/start_ragged.cuh has corrected them
  const int* cu_seqlens_k;     // varlen without kv_cache
  const int* seqused_q;        // varlen; may be null
  const int* seqused_k;        // varlen without kv_cache; may be null
  const int* cache_seqlens;    // kv_cache; null if every sequence has seq_k keys
  const int* cache_batch_idx;  // kv_cache; may be null
  const int* cache_leftpad;    // kv_cache; may be null
  const int* block_table;      // page_rows

  int batch, heads;
  int group;         // query heads per KV head
  int seq_q, seq_k;  // with varlen, the totals; with a cache or pages, seq_k is the capacity
  int d_head, d_value;
  int appended;  // keys that were written after cache_seqlens; with varlen, none or one a query
  int page_size, block_table_stride;

  BlockLists lists;       // block_list
  i64 program_words[60];  // program: the addresses, sizes and strides of its tensors
  int batch_innermost;    // program: it reads a matrix that the batch shares, and L2 should keep
  int mask_slots;         // block_list: where in a tile's list a PackedMask starts; 0 if none does
};

}  // namespace fa
