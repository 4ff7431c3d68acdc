// The main backward kernel for any GPU from sm_80 on. A CTA takes one block of keys.
// P and dS pass through shared memory, so each product can be cut among the warps as suits it best.
#pragma once

#include "arch/sm80/tile_copy.cuh"
#include "arch/sm80/warp_share.cuh"
#include "kernels/backward/score_gradient.cuh"
#include "ptx/kernel.cuh"

namespace fa::backward::portable {

using namespace sm80;

template <class Config, class Traits>
class Kernel {
  using Element = typename Config::Element;
  static constexpr int kValueCols = kValueWidth<Config, Traits>;
  static_assert(Config::stages == 1 || Config::stages == 2, "stages must be 1 or 2");
  static_assert(!Config::staggered || Config::stages == 2, "staggered needs two stages");

  using KTile = SharedTile<Element, Config::B_c, Config::d_head>;
  using VTile = SharedTile<Element, Config::B_c, kValueCols>;
  using QTile = SharedTile<Element, Config::B_r, Config::d_head>;
  using DoTile = SharedTile<Element, Config::B_r, kValueCols>;
  using ScoreTile = SharedTile<Element, Config::B_c, max(Config::B_r, kPanelWidth<Element>)>;
  using Info = StepInfo<Config::B_r>;

  template <int kRows, int kCols>
  using Share = WarpShare<kRows, kCols, Config::n_warps>;
  // A wide head's tiles are so low that some warps may get no scores.
  static constexpr int kScoreWarps =
      min(Config::n_warps, Config::B_c* Config::B_r / (kFragmentRows * kSliceCols));
  using Scores = WarpShare<Config::B_c, Config::B_r, kScoreWarps>;
  using Dk = Share<Config::B_c, Config::d_head>;
  using Dv = Share<Config::B_c, kValueCols>;
  using Dq = Share<Config::B_r, Config::d_head>;

  static constexpr int kPOffset = KTile::kBytes + VTile::kBytes;
  static constexpr int kQOffset = kPOffset + 2 * ScoreTile::kBytes;
  static constexpr int kStageBytes = QTile::kBytes + DoTile::kBytes;
  static constexpr int kInfoOffset = kQOffset + Config::stages * kStageBytes;
  static constexpr int kBlockOffset = kInfoOffset + Config::stages * Info::kBytes;

 public:
  using Params = backward::Params;
  static constexpr int kThreads = Config::n_warps * kWarpSize;
  static constexpr int kMinCtasPerSm = 1;
  static constexpr int kSharedBytes = kBlockOffset + sizeof(KeyBlock);

  static FA_DEVICE void run(const Params& params) {
    if (ptx::warp_index() == 0) {
      // A CTA that waits to add to a sum needs those with lower tickets to have started. CUDA does
      // not promise that of lower CTA indices.
      const int ticket = params.ticket_counter ? take_ticket(params.ticket_counter, params.tickets)
                                               : ptx::cta_index();
      const KeyBlock block = Steps{params}.block_of(ticket);
      if (ptx::lane_index() == 0) ptx::store_shared(at(kBlockOffset), block);
    }
    ptx::sync_cta();
    if (block()) Kernel(params).work();
  }

 private:
  using Steps = Schedule<Config, Traits>;
  using Copy = TileCopy<kThreads>;

  // A tile of P or dS is at least a panel wide, even if there are fewer queries.
  struct ByQueries : RowsOf<ScoreTile> {
    static constexpr int kSlices = Config::B_r / kSliceCols;
  };

  FA_DEVICE explicit Kernel(const Params& params) : params_(params) {}

  // After a barrier all warps would work out addresses together, and later add dQ together, with
  // the tensor cores idle. Staggered, half of them take each pair of jobs in the other order.
  static FA_DEVICE bool is_offbeat() {
    return Config::staggered && ptx::warp_index() >= Config::n_warps / 2;
  }

  FA_DEVICE void work() const {
    const Steps schedule{params_};
    Dk dk;
    Dv dv;
    dk.clear();
    dv.clear();
    int steps = ptx::uniform(block().steps());
    if (steps > 0) {
      const Range rows = block().template rows_in_sight<Traits>(problem());
      const int first_row = kBoundedLeft<Traits> ? max(rows.begin, 0) : 0;
      Copy::request(k(), key_rows(problem().k), Extent{rows.end, problem().d_head, first_row});
      Copy::request(v(), key_rows(problem().v), Extent{rows.end, problem().d_value, first_row});
      request_step(schedule.first_step(block()), stage_for(steps));
    }

    FA_NO_UNROLL for (; steps > 0; steps--) {
      const int stage = stage_for(steps);
      const auto request_next = [&] {
        if (steps > 1) request_step(schedule.step_after(block(), info(stage).step()), stage ^ 1);
      };
      Copy::await();
      if (Config::stages == 2 && !is_offbeat()) request_next();
      if (kScoreWarps == Config::n_warps || ptx::warp_index() < kScoreWarps) write_p_and_ds(stage);
      if (is_offbeat()) request_next();
      ptx::sync_cta();

      if (is_offbeat()) add_dq(info(stage).step());
      multiply_add<Element>(dv.fragments, ByQueries{{p(), Dv::row()}},
                            ColumnsOf{d_o(stage), Dv::col()});
      multiply_add<Element>(dk.fragments, ByQueries{{ds(), Dk::row()}},
                            ColumnsOf{q(stage), Dk::col()});

      // With one stage, dQ is all there is to cover the next loads.
      const Step step = info(stage).step();
      if (Config::stages == 1 && steps > 1) {
        ptx::sync_cta();
        request_step(schedule.step_after(block(), step), 0);
      }
      if (!is_offbeat()) add_dq(step);
    }

    if (params_.is_cut()) sum_parts(dk, dv);
    if (!block().dkv.finishes) return;

    // dK and dV leave through the tiles of K and V.
    ptx::sync_cta();
    write_tile(k(), dk, problem().scale);
    write_tile(v(), dv, 1);
    ptx::sync_cta();
    Copy::store(k(), key_rows(params_.d_k), Extent{block().keys(), problem().d_head});
    Copy::store(v(), key_rows(params_.d_v), Extent{block().keys(), problem().d_value});
  }

  FA_DEVICE void request_step(const Step& step, int stage) const {
    constexpr int kChunks = SharedStats<Config::B_r>::kBytes / sizeof(Chunk);
    static_assert(kChunks <= kThreads, "each thread copies one chunk of the stats");
    const Chunk* stats =
        reinterpret_cast<const Chunk*>(params_.stats + Steps{params_}.stats_index(block(), step));
    const int i = ptx::thread_index();
    if (i == 0) ptx::store_shared(info(stage).step_address(), step);
    if (i < kChunks) ptx::copy_async(info(stage).stats().address + i * sizeof(Chunk), stats + i);
    Copy::request(q(stage), query_rows(problem().q, step), Extent{step.rows, problem().d_head});
    Copy::request(d_o(stage), query_rows(params_.d_o, step), Extent{step.rows, problem().d_value});
  }

  FA_DEVICE void write_p_and_ds(int stage) const {
    const u32 own_stats =
        info(stage).stats().address + Scores::col() / kFragmentRows * sizeof(RowStats);
    using Gradient = ScoreGradient<Element, Traits, Scores::kCols>;
    typename Gradient::Inputs inputs[Scores::kFragments];
    const auto gradient = [&](int i) { return Gradient{problem(), {own_stats}, inputs[i]}; };
    const auto place = [&](int i) {
      return [=] { return Place::of(block(), info(stage).step(), Scores::row(i), Scores::col()); };
    };
    const SlowPaths slow_paths = info(stage).slow_paths();

    Scores scores, d_weights;
    multiply_rows<Element>(scores.fragments, RowsOf{k(), Scores::row()},
                           RowsOf{q(stage), Scores::col()});
    FA_UNROLL for (int i = 0; i < Scores::kFragments; i++) {
      gradient(i).prepare(place(i));
      const auto weights = gradient(i).recompute_weights(scores.fragments[i], slow_paths, place(i));
      store_fragment(p(), weights, Scores::row(i), Scores::col());
    }
    multiply_rows<Element>(d_weights.fragments, RowsOf{v(), Scores::row()},
                           RowsOf{d_o(stage), Scores::col()});
    FA_UNROLL for (int i = 0; i < Scores::kFragments; i++) {
      store_fragment(
          ds(), gradient(i).score_gradients(scores.fragments[i], d_weights.fragments[i], place(i)),
          Scores::row(i), Scores::col());
    }
  }

  FA_DEVICE void add_dq(const Step& step) const {
    Dq dq;
    multiply<Element>(dq.fragments, ColumnsOf{ds(), Dq::row()}, ColumnsOf{k(), Dq::col()});
    FA_UNROLL for (int i = 0; i < Dq::kFragments; i++) {
      if (Dq::row(i) >= step.rows) break;
      const i64 strip = step.first_strip + Dq::row(i) / kFragmentRows;
      int* semaphore =
          params_.dq_semaphores + strip * kQuerySemaphores<Config> + Dq::col() / kSliceCols;
      if constexpr (Config::deterministic) ptx::await_count(semaphore, step.dq.waits_for);
      StripSums<Config::d_head, 1>(params_.dq_sums, strip)
          .contribute({}, dq.fragments[i], Dq::col());
      if constexpr (Config::deterministic) {
        ptx::sync_warp();
        if (ptx::lane_index() == 0) ptx::count_up(semaphore);
      }
    }
  }

  FA_DEVICE void sum_parts(Dk& dk, Dv& dv) const {
    const Addend addend = block().dkv;
    if (addend.starts && addend.finishes) return;
    const i64 first_strip = block().template first_strip<Traits>(problem());
    int* semaphore = params_.dkv_semaphores + first_strip * kKeySemaphores<Config>;
    const auto contribute = [&](auto& share, int first_col) {
      FA_UNROLL for (int i = 0; i < share.kFragments; i++) {
        if (share.row(i) >= block().keys()) break;
        StripSums<Config::d_head + kValueCols, 1>(params_.dkv_sums,
                                                  first_strip + share.row(i) / kFragmentRows)
            .contribute(addend, share.fragments[i], first_col + share.col());
      }
    };
    ptx::await_count(semaphore, addend.waits_for);
    contribute(dk, 0);
    contribute(dv, Config::d_head);
    ptx::sync_cta();
    if (addend.signals && ptx::thread_index() == 0) ptx::count_up(semaphore);
  }

  template <class Tile, class Result>
  static FA_DEVICE void write_tile(Tile tile, Result& result, float scale) {
    FA_UNROLL for (int i = 0; i < Result::kFragments; i++) {
      result.fragments[i].scale_rows({scale, scale});
      store_fragment(tile, to_operand<Element>(result.fragments[i]), Result::row(i), Result::col());
    }
  }

  FA_DEVICE StridedRows<Element> key_rows(const TensorRef& tensor) const {
    const Sequence sequence = block().sequence;
    return {tensor.at<Element>(sequence.kv_batch, sequence.k_start + block().first_key,
                               block().kv_head),
            tensor.row_stride};
  }

  FA_DEVICE StridedRows<Element> query_rows(const TensorRef& tensor, const Step& step) const {
    const Sequence sequence = block().sequence;
    return {tensor.at<Element>(sequence.batch, sequence.q_start + step.first_query, step.head),
            tensor.row_stride};
  }

  FA_DEVICE const Problem& problem() const { return params_.problem; }

  static FA_DEVICE u32 at(int offset) { return ptx::shared_base() + offset; }
  static FA_DEVICE KTile k() { return {at(0)}; }
  static FA_DEVICE VTile v() { return {at(KTile::kBytes)}; }
  static FA_DEVICE ScoreTile p() { return {at(kPOffset)}; }
  static FA_DEVICE ScoreTile ds() { return {at(kPOffset + ScoreTile::kBytes)}; }
  static FA_DEVICE QTile q(int stage) { return {at(kQOffset + stage * kStageBytes)}; }
  static FA_DEVICE DoTile d_o(int stage) { return {q(stage).address + QTile::kBytes}; }
  static FA_DEVICE Info info(int stage) { return {at(kInfoOffset + stage * Info::kBytes)}; }
  static FA_DEVICE KeyBlock block() { return ptx::load_shared<KeyBlock>(at(kBlockOffset)); }
  static FA_DEVICE int stage_for(u32 steps_left) { return steps_left % Config::stages; }

  const Params& params_;
};

}  // namespace fa::backward::portable
