// The 16 rows of a work item that one fragment holds: which queries and heads they are, and their
// way to global memory without a stop in shared memory.
#pragma once

#include "attention/output.cuh"
#include "attention/score_modifier.cuh"
#include "attention/softmax.cuh"
#include "kernels/forward/schedule.cuh"

namespace fa::forward {

template <class Element, class Traits>
class QueryRows {
 public:
  // `offset` counts rows from the top of the work's tile, and is the same in every lane.
  FA_DEVICE QueryRows(const Problem& problem, const Work& work, int offset)
      : problem_(problem), work_(work) {
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      const int row = work.first_row + offset + lane_row(r);
      query_[r] = row / packed();
      head_[r] = work.head * packed() + row % packed();
    }
  }

  FA_DEVICE KeyMask<Traits> mask() const {
    return mask_keys(Visibility<Traits>{problem_, work_.sequence}, query_);
  }

  FA_DEVICE RowModifiers<Traits> modifiers() const {
    using Modifier = ScoreModifier<Traits>;
    const Sequence& sequence = work_.sequence;
    RowModifiers<Traits> modifiers{
        {Modifier(problem_, sequence, head_[0]), Modifier(problem_, sequence, head_[1])}, query_};
    if constexpr (ProgramOf<Traits>::kMayPackMask) {
      const int first_query = query_[0] & -kFragmentRows;
      modifiers.packed = PackedMask::of(problem_, sequence.batch, work_.head, first_query);
    }
    return modifiers;
  }

  FA_DEVICE Descales descales() const {
    return {problem_, work_.sequence.batch, work_.kv_head<Traits>(problem_)};
  }

  // Counts the sink, makes up for dropout, and descales V.
  FA_DEVICE RowSummary adjusted(RowSummary summary, float v_descale = 1) const {
    if (Traits::sinks && work_.split.index == 0) {
      FA_UNROLL for (int r = 0; r < kLaneRows; r++)
        add_sink(summary, r);
    }
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      // A bias may hide a whole row with the lowest float, which log2 units cannot hold.
      if (ProgramOf<Traits>::kScores && summary.inverse_sum[r] > 0) {
        summary.lse_log2[r] = ptx::max(summary.lse_log2[r], -bf16::kLargest);
      }
      if constexpr (Traits::dropout) summary.inverse_sum[r] *= problem_.dropout_scale;
      if constexpr (Traits::descaled) summary.inverse_sum[r] *= v_descale;
    }
    return summary;
  }

  // The first two lanes of a quad take a row each.
  FA_DEVICE void store_lse(const RowSummary& summary) const {
    if (!problem_.lse.data && !is_partial()) return;
    const int r = ptx::lane_index() % 4;
    const auto pick = [&](auto per_row) { return r == 0 ? per_row[0] : per_row[1]; };
    if (r >= kLaneRows || pick(query_) >= work_.sequence.seq_q) return;
    float* lse = is_partial() ? problem_.partial_lse + partial_row(pick(query_), pick(head_))
                              : row_of<float>(problem_.lse, pick(query_), pick(head_));
    ptx::store_global(lse, pick(summary.lse_log2) * kLn2);
  }

  // Counts the sink, stores the log-sum-exp, and returns the factor that normalises each row.
  FA_DEVICE PerRow<float> conclude(RowSummary summary) const {
    summary = adjusted(summary, Traits::descaled ? descales().of_v() : 1);
    store_lse(summary);
    return summary.inverse_sum;
  }

  // kIsWhole promises that the head has all of these columns.
  template <bool kIsWhole = false, int kCols>
  FA_DEVICE void store_output(Accumulator<kCols>& out, PerRow<float> inverse_sum,
                              int first_col = 0) const {
    if (is_partial()) {
      out.scale_rows(inverse_sum);
      store_partial(out, first_col);
    } else if (kIsWhole || problem_.d_value - first_col >= kCols) {
      // A constant, so no store needs a test of its own.
      store_rounded(round_output<Element>(out, inverse_sum), first_col, kCols);
    } else {
      store_rounded(round_output<Element>(out, inverse_sum), first_col,
                    problem_.d_value - first_col);
    }
  }

 private:
  FA_DEVICE int packed() const { return rows_per_query<Traits>(problem_); }
  FA_DEVICE bool exists(int r) const { return query_[r] < work_.sequence.seq_q; }

  template <class T>
  FA_DEVICE T* row_of(const TensorRef& tensor, int query, int head) const {
    return tensor.at<T>(work_.sequence.batch, work_.sequence.q_start + query, head);
  }

  FA_DEVICE bool is_partial() const { return Traits::split_kv && work_.split.count > 1; }

  FA_DEVICE i64 partial_row(int query, int head) const {
    const Split& split = work_.split;
    return i64(split.first_partial + query * split.count + split.index) * problem_.heads + head;
  }

  // Neighbouring lanes swap halves of a slice first, so that a quad writes a whole 32-byte sector.
  template <int kCols>
  FA_DEVICE void store_rounded(const Operand<Element, kCols>& out, int first_col,
                               int columns) const {
    struct alignas(8) FourElements {
      u32 first_pair, second_pair;
    };
    const bool right_half = ptx::lane_index() % 2;
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      Element* row =
          row_of<Element>(problem_.o, query_[r], head_[r]) + first_col + lane_column() / 4 * 4;
      FA_UNROLL for (int slice = 0; slice < kCols / kSliceCols; slice++) {
        const u32 left = out.pair(r, 4 * slice), right = out.pair(r, 4 * slice + 2);
        const u32 theirs = ptx::shuffle_xor(right_half ? left : right, 1);
        const int col = slice * kSliceCols + (right_half ? 8 : 0);
        if (!exists(r) || (columns < kCols && col >= columns)) continue;
        ptx::store_global(reinterpret_cast<FourElements*>(row + col),
                          right_half ? FourElements{theirs, right} : FourElements{left, theirs});
      }
    }
  }

  // One split's result stays in fp32 until the merge.
  template <int kCols>
  FA_DEVICE void store_partial(const Accumulator<kCols>& out, int first_col) const {
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      if (!exists(r)) continue;
      float* row =
          problem_.partial_o + partial_row(query_[r], head_[r]) * problem_.d_value + lane_column();
      FA_UNROLL for (int c = 0; c < out.kLaneCols; c += 2) {
        const int col = first_col + out.column_offset(c);
        if (col >= problem_.d_value) break;
        ptx::store_global(reinterpret_cast<Float2*>(row + col), {out.at(r, c), out.at(r, c + 1)});
      }
    }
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
  PerRow<int> query_, head_;
};

}  // namespace fa::forward
