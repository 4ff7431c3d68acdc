// The argument of the backward kernels. fa_kernels/problem/params.py reads it.
//
// With P the attention weights, and delta = rowsum(dO * O) - dLSE for each query:
//
//   dV = P^T dO      dP = dO V^T      dS = P * (dP - delta)      dK = dS^T Q      dQ = dS K
//
// preprocess.cuh finds delta. The main kernel keeps a block of keys and walks over the queries that
// see it, so dK and dV stay in registers, while dQ is summed in global memory. The last key block
// rounds those sums, or else convert.cuh does. For wide heads, see slab.cuh.
#pragma once

#include "kernels/backward/slab.cuh"

namespace fa::backward {

struct RowStats;
struct StatTerms;

// How the work of a block of keys is cut.
struct Parts {
  int by_heads;  // it divides the group
  int by_queries;

  FA_DEVICE int count() const { return by_heads * by_queries; }
};

struct Params {
  Problem problem;
  TensorRef d_o;
  TensorRef d_q, d_k, d_v;
  TensorRef d_lse;       // may be null
  TensorRef sink_terms;  // sinks: each query's share of its head's gradient
  float* d_sinks;

  RowStats* stats;
  StatTerms* stat_terms;  // folded_stats
  float* dq_sums;
  int* dq_semaphores;  // null if no CTA waits for another's dQ
  float* dkv_sums;     // only if key blocks are cut into parts
  int* dkv_semaphores;
  u32* ticket_counter;
  int tickets;
  int section_stacks;
  Parts parts;
  int tail_kv_heads;  // if not 0, only the batch's first so many are cut, and they run last
  Slab slab;          // dq_kernel

  FA_DEVICE bool is_cut() const { return parts.count() > 1; }
};

}  // namespace fa::backward
