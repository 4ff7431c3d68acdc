// Combines the partial results of a call whose keys were split, weighing each by its log-sum-exp.
//
// With few rows and many splits, latency is all that counts. So up to eight lanes share the same
// four columns, as long as the grid has threads to spare, and 32 splits arrive in one trip to
// memory.
#pragma once

#include "attention/output.cuh"
#include "ptx/kernel.cuh"
#include "ptx/launch_order.cuh"
#include "schedule/batch_plan.cuh"

namespace fa::auxiliary {

// fa_kernels/problem/params.py reads it.
struct MergeSplitsParams {
  Problem problem;
  int* plan;  // null if the batch is dense and every query has `splits`
  int splits;
};

template <class Config>
class MergeSplits {
 public:
  using Params = MergeSplitsParams;
  static constexpr int kThreads = 128;
  static constexpr int kMinCtasPerSm = 8;
  static constexpr int kSharedBytes = 0;

  // The plan was complete before the forward kernel let this one start.
  static FA_DEVICE void run(const Params& params) {
    const Problem& problem = params.problem;
    const BatchPlan plan{params.plan, problem.batch};
    const int queries =
        plan.table ? plan.total(BatchPlan::kSplitQueries) : problem.batch * problem.seq_q;
    const int row_pieces = problem.d_value / kLaneColumns;
    const int pieces = queries * problem.heads * row_pieces;
    const int warps = ptx::cta_count() * (kThreads / kWarpSize);
    int warp_pieces = kWarpSize / kMaxSplitLanes;
    while (warp_pieces < kWarpSize && warps * warp_pieces < pieces) warp_pieces *= 2;

    const int warp = ptx::cta_index() * (kThreads / kWarpSize) + ptx::warp_index();
    const int lane = ptx::lane_index();
    for (int first = warp * warp_pieces; first < pieces; first += warps * warp_pieces) {
      const int piece = min(first + lane % warp_pieces, pieces - 1), row = piece / row_pieces;
      const int head = row % problem.heads, column = piece % row_pieces * kLaneColumns;
      const Query query = find_query(params, row / problem.heads);
      ptx::wait_for_previous_kernel();
      Sum sum = add_up(problem, query, head, column, lane / warp_pieces, kWarpSize / warp_pieces);
      for (int mask = warp_pieces; mask < kWarpSize; mask *= 2) sum.add(sum.in_lane(mask));

      if (lane >= min(warp_pieces, pieces - first)) continue;
      Element* out = problem.o.at<Element>(query.batch, query.row, head) + column;
      ptx::store_global(reinterpret_cast<Packed*>(out), sum.average());
      if (problem.lse.data && column == 0) {
        ptx::store_global(problem.lse.at<float>(query.batch, query.row, head), sum.lse());
      }
    }
    ptx::wait_for_previous_kernel();  // even with nothing to merge, the call ends with this kernel
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kLaneColumns = 4;
  static constexpr int kMaxSplitLanes = 8;
  static constexpr int kInFlight = 4;
  // The weights of 256 splits add up to less than 1, so a sum of finite values stays finite.
  static constexpr float kPeakWeight = 1.0 / 512;

  struct alignas(16) Columns {
    float at[kLaneColumns];
  };

  struct alignas(8) Packed {
    u32 low, high;
  };

  // Some splits' outputs, each times exp(its log-sum-exp - peak), and the sum of those weights.
  struct Sum {
    float peak = -ptx::infinity();
    float weight = 0;
    Columns columns = {};

    static FA_DEVICE Sum of(float lse, Columns output) {
      FA_UNROLL for (float& value : output.at)
        value *= kPeakWeight;
      return {lse, kPeakWeight, output};
    }

    FA_DEVICE void add(const Sum& other) {
      const float top = ptx::max(peak, other.peak);
      const float ours = weight_under(top), theirs = other.weight_under(top);
      FA_UNROLL for (int c = 0; c < kLaneColumns; c++) {
        columns.at[c] = columns.at[c] * ours + other.columns.at[c] * theirs;
      }
      weight = weight * ours + other.weight * theirs;
      peak = top;
    }

    // A split that saw no key has -inf, and counts for nothing.
    FA_DEVICE float weight_under(float top) const {
      return peak == -ptx::infinity() ? 0 : ptx::exp2((peak - top) * kLog2E);
    }

    FA_DEVICE Sum in_lane(int mask) const {
      Sum other{ptx::shuffle_xor(peak, mask), ptx::shuffle_xor(weight, mask)};
      FA_UNROLL for (int c = 0; c < kLaneColumns; c++) {
        other.columns.at[c] = ptx::shuffle_xor(columns.at[c], mask);
      }
      return other;
    }

    FA_DEVICE Packed average() const {
      const float factor = weight == 0 ? 0 : ptx::reciprocal(weight);
      const auto mean = [&](int c) { return saturating_mean<Element>(columns.at[c], factor); };
      return {ptx::pack<Element>(mean(0), mean(1)), ptx::pack<Element>(mean(2), mean(3))};
    }

    FA_DEVICE float lse() const { return ptx::fma(ptx::log2(weight / kPeakWeight), kLn2, peak); }
  };

  struct Query {
    int batch, row;  // in the output
    int first_partial, splits;
  };

  static FA_DEVICE Query find_query(const Params& params, int number) {
    const Problem& problem = params.problem;
    const BatchPlan plan{params.plan, problem.batch};
    if (!plan.table) {
      return {number / problem.seq_q, number % problem.seq_q, number * params.splits,
              params.splits};
    }
    const auto [batch, index] = plan.find(BatchPlan::kSplitQueries, number);
    const auto [sequence, splits, first_partial] = plan.entry(batch);
    return {batch, sequence.q_start + index, first_partial + index * splits, splits};
  }

  // The splits first, first + step, and so on.
  static FA_DEVICE Sum add_up(const Problem& problem, Query query, int head, int column, int first,
                              int step) {
    Sum sum;
    for (; first < query.splits; first += kInFlight * step) {
      Sum parts[kInFlight];
      FA_UNROLL for (int i = 0; i < kInFlight; i++) {
        const int split = first + i * step;
        if (split >= query.splits) continue;
        const i64 row = i64(query.first_partial + split) * problem.heads + head;
        const float* values = problem.partial_o + row * problem.d_value + column;
        parts[i] = Sum::of(ptx::load_global(problem.partial_lse + row),
                           ptx::load_global(reinterpret_cast<const Columns*>(values)));
      }
      FA_UNROLL for (int i = 0; i < kInFlight; i++)
        sum.add(parts[i]);
    }
    return sum;
  }
};

}  // namespace fa::auxiliary
