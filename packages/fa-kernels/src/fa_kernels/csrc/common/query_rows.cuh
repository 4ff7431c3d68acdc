// The 16 rows of a work item that one fragment holds: which queries and heads they are, and their
// way to and from global memory without a stop in shared memory.
#pragma once

#include "common/schedule.cuh"
#include "common/score_modifier.cuh"
#include "common/softmax.cuh"

namespace fa {

template <class Element, class Traits>
class QueryRows {
 public:
  // `offset` counts rows from the top of the work's tile, and is the same in every lane.
  FA_DEVICE QueryRows(const Problem& problem, const Work& work, int offset)
      : problem_(problem), work_(work), first_row_(work.first_row + offset) {
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      const int row = first_row_ + lane_row(r);
      query_[r] = row / packed();
      head_[r] = work.head * packed() + row % packed();
    }
  }

  template <int kKeys>
  FA_DEVICE Mask<Traits, kKeys> mask() const {
    const Range all{first_row_ / packed(), ceil_div(first_row_ + kFragmentRows, packed())};
    return {visibility(), all, query_};
  }

  FA_DEVICE ScoreModifier<Traits> modifier() const { return {visibility(), query_, head_}; }

  // Rows and columns that do not exist load as zeros.
  template <int kCols>
  FA_DEVICE void load_q(Operand<Element, kCols>& q) const {
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      const Element* row = row_of<const Element>(problem_.q, r, head_[r]) + lane_column();
      FA_UNROLL for (int c = 0; c < Accumulator<kCols>::kLaneCols; c += 2) {
        const int col = Accumulator<kCols>::column_offset(c);
        const bool present = exists(r) && col < problem_.d_head;
        q.pair(r, c) = present ? ptx::load_global(reinterpret_cast<const u32*>(row + col)) : 0;
      }
    }
  }

  // Counts the sink, stores the log-sum-exp, and returns the factor that normalises each row.
  FA_DEVICE PerRow<float> conclude(RowSummary summary) const {
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      if (Traits::sinks && work_.split == 0) add_sink(summary, r);
      if (problem_.lse.data && exists(r) && lane_column() == 0) {
        ptx::store_global(output_row<float>(problem_.lse, r), summary.lse_log2[r] * kLn2);
      }
    }
    return summary.inverse_sum;
  }

  // One split's partial result stays in fp32 until the merge.
  template <int kCols>
  FA_DEVICE void store_output(const Accumulator<kCols>& out) const {
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      FA_UNROLL for (int c = 0; c < out.kLaneCols; c += 2) {
        if (!exists(r) || out.column_offset(c) >= problem_.d_value) continue;
        const int col = out.column_offset(c) + lane_column();
        if constexpr (Traits::split_kv) {
          ptx::store_global(reinterpret_cast<Float2*>(output_row<float>(problem_.o, r) + col),
                            {out.at(r, c), out.at(r, c + 1)});
        } else {
          ptx::store_global(reinterpret_cast<u32*>(output_row<Element>(problem_.o, r) + col),
                            ptx::pack<Element>(out.at(r, c), out.at(r, c + 1)));
        }
      }
    }
  }

 private:
  FA_DEVICE int packed() const { return rows_per_query<Traits>(problem_); }
  FA_DEVICE bool exists(int r) const { return query_[r] < work_.sequence.seq_q; }
  FA_DEVICE Visibility<Traits> visibility() const { return {problem_, work_.sequence}; }

  template <class T>
  FA_DEVICE T* row_of(const TensorRef& tensor, int r, int head) const {
    return tensor.at<T>(work_.sequence.batch, work_.sequence.q_start + query_[r], head);
  }

  template <class T>
  FA_DEVICE T* output_row(const TensorRef& tensor, int r) const {
    return row_of<T>(tensor, r, (Traits::split_kv ? work_.split * problem_.heads : 0) + head_[r]);
  }

  // A sink is one more term of the denominator. Either term may dwarf the other, or be empty.
  FA_DEVICE void add_sink(RowSummary& summary, int r) const {
    const float sink = ptx::load_global(problem_.sinks + head_[r]) * kLog2E;
    const float keys = summary.lse_log2[r], larger = ptx::max(keys, sink);
    if (larger == -ptx::infinity()) return;
    const float keys_part = ptx::exp2(keys - larger), both = keys_part + ptx::exp2(sink - larger);
    summary.inverse_sum[r] *= keys_part * ptx::reciprocal(both);
    summary.lse_log2[r] = larger + ptx::log2(both);
  }

  const Problem& problem_;
  const Work& work_;
  int first_row_;
  PerRow<int> query_, head_;
};

}  // namespace fa
