// The main backward kernel for any GPU from sm_80 on. A block of threads takes one block of keys.
// P and dS pass through shared memory, so each product can be cut among the warps as suits it best.
#pragma once

#include "backward/portable/warp_share.cuh"
#include "backward/score_gradient.cuh"
#include "portable/tile_copy.cuh"
#include "ptx/kernel.cuh"

namespace fa::backward::portable {

using namespace fa::portable;

template <class Config, class Traits>
class Kernel {
  using Element = typename Config::Element;
  static constexpr int kValueCols = kValueWidth<Config, Traits>;
  static_assert(Config::stages == 1 || Config::stages == 2, "stages must be 1 or 2");

  using KTile = SharedTile<Config::B_c, Config::d_head>;
  using VTile = SharedTile<Config::B_c, kValueCols>;
  using QTile = SharedTile<Config::B_r, Config::d_head>;
  using DoTile = SharedTile<Config::B_r, kValueCols>;
  using ScoreTile = SharedTile<Config::B_c, max(Config::B_r, kPanelCols)>;
  using Stats = SharedStats<Config::B_r>;

  template <int kRows, int kCols>
  using Share = WarpShare<kRows, kCols, Config::n_warps>;
  using Scores = Share<Config::B_c, Config::B_r>;
  using Dk = Share<Config::B_c, Config::d_head>;
  using Dv = Share<Config::B_c, kValueCols>;
  using Dq = Share<Config::B_r, Config::d_head>;

  static constexpr int kPOffset = KTile::kBytes + VTile::kBytes;
  static constexpr int kQOffset = kPOffset + 2 * ScoreTile::kBytes;
  static constexpr int kStageBytes = QTile::kBytes + DoTile::kBytes;
  static constexpr int kStatsOffset = kQOffset + Config::stages * kStageBytes;

 public:
  using Params = backward::Params;
  static constexpr int kThreads = Config::n_warps * kWarpSize;
  static constexpr int kMinBlocksPerSm = 1;
  static constexpr int kSharedBytes = kStatsOffset + Config::stages * Stats::kBytes;

  static FA_DEVICE void run(const Params& params) {
    const Steps schedule{params};
    if (const KeyBlock block = schedule.block_of(ticket(schedule))) Kernel(params, block).work();
  }

 private:
  using Steps = Schedule<Traits, Config::B_r, Config::B_c>;
  using Copy = TileCopy<kThreads>;

  // A tile of P or dS is at least a panel wide, even if there are fewer queries.
  struct ByQueries : RowsOf<ScoreTile> {
    static constexpr int kSlices = Config::B_r / kSliceCols;
  };

  FA_DEVICE Kernel(const Params& params, const KeyBlock& block) : params_(params), block_(block) {}

  // Blocks that wait for their turn rely on earlier tickets having started. Nothing promises that
  // of block numbers.
  static FA_DEVICE int ticket(Steps schedule) {
    if constexpr (!Config::deterministic) return ptx::block_index();
    if (ptx::thread_index() == 0) ptx::store_shared(p().address, schedule.take_ticket());
    ptx::sync_block();
    return ptx::uniform(ptx::load_shared<int>(p().address));
  }

  FA_DEVICE void work() const {
    const Steps schedule{params_};
    Dk dk;
    Dv dv;
    dk.clear();
    dv.clear();
    Step step = schedule.first_step(block_);
    if (block_.steps > 0) {
      Copy::request(k(), key_rows(problem().k), Extent{block_.keys(), problem().d_head});
      Copy::request(v(), key_rows(problem().v), Extent{block_.keys(), problem().d_value});
      request_step(step, 0);
    }

    FA_NO_UNROLL for (int done = 0; done < block_.steps; done++) {
      const int stage = u32(done) % Config::stages;
      const Step next = schedule.step_after(block_, step);
      const bool more = done + 1 < block_.steps;
      Copy::await();
      if (Config::stages == 2 && more) request_step(next, stage ^ 1);

      write_p_and_ds(step, stage);
      ptx::sync_block();
      multiply_add<Element>(dv.fragments, ByQueries{{p(), Dv::row()}},
                            ColumnsOf{d_o(stage), Dv::col()});
      multiply_add<Element>(dk.fragments, ByQueries{{ds(), Dk::row()}},
                            ColumnsOf{q(stage), Dk::col()});
      if (Config::stages == 1 && more) {
        ptx::sync_block();
        request_step(next, 0);
      }
      add_dq(step);
      step = next;
    }

    // dK and dV leave through the tiles of K and V.
    ptx::sync_block();
    write_tile(k(), dk, problem().scale);
    write_tile(v(), dv, 1);
    ptx::sync_block();
    Copy::store(k(), key_rows(params_.d_k), Extent{block_.keys(), problem().d_head});
    Copy::store(v(), key_rows(params_.d_v), Extent{block_.keys(), problem().d_value});
  }

  FA_DEVICE void request_step(const Step& step, int stage) const {
    static_assert(Stats::kBytes <= kThreads * sizeof(Chunk), "each thread copies one chunk");
    const Chunk* chunks = reinterpret_cast<const Chunk*>(Steps{params_}.stats_of(block_, step));
    if (const u32 i = ptx::thread_index(); i < Stats::kBytes / sizeof(Chunk)) {
      ptx::copy_async(stats(stage) + i * sizeof(Chunk), chunks + i);
    }
    Copy::request(q(stage), query_rows(problem().q, step), Extent{step.rows, problem().d_head});
    Copy::request(d_o(stage), query_rows(params_.d_o, step), Extent{step.rows, problem().d_value});
  }

  FA_DEVICE void write_p_and_ds(const Step& step, int stage) const {
    using Gradient = ScoreGradient<Element, Traits, Scores::kCols>;
    const u32 own_stats = stats(stage) + Scores::col() / kFragmentRows * sizeof(RowStats);
    const Gradient gradient{problem(), {own_stats}};
    const Care care{gradient.stats.has_references(), bool(step.masked)};

    Scores scores, d_weights;
    multiply<Element>(scores.fragments, RowsOf{k(), Scores::row()},
                      RowsOf{q(stage), Scores::col()});
    FA_UNROLL for (int i = 0; i < Scores::kFragments; i++) {
      const Place place{block_.sequence, step.head, step.first_query + Scores::col(),
                        block_.first_key + Scores::row(i)};
      const auto weights = gradient.weigh(scores.fragments[i], care, [&] { return place; });
      store_fragment(p(), weights, Scores::row(i), Scores::col());
    }
    multiply<Element>(d_weights.fragments, RowsOf{v(), Scores::row()},
                      RowsOf{d_o(stage), Scores::col()});
    FA_UNROLL for (int i = 0; i < Scores::kFragments; i++) {
      store_fragment(ds(), gradient.chain(scores.fragments[i], d_weights.fragments[i]),
                     Scores::row(i), Scores::col());
    }
  }

  FA_DEVICE void add_dq(const Step& step) const {
    Dq dq;
    multiply<Element>(dq.fragments, ColumnsOf{ds(), Dq::row()}, ColumnsOf{k(), Dq::col()});
    FA_UNROLL for (int i = 0; i < Dq::kFragments; i++) {
      if (Dq::row(i) >= step.rows) break;
      const auto sums = DqSums<Config::d_head, 1>::of_strip(
          params_, step.first_strip + Dq::row(i) / kFragmentRows);
      if constexpr (Config::deterministic) {
        sums.add_in_turn(params_, dq.fragments[i], Dq::col(), step.turn);
      } else {
        sums.add(dq.fragments[i], Dq::col());
      }
    }
  }

  template <class Tile, class Result>
  static FA_DEVICE void write_tile(Tile tile, Result& result, float scale) {
    FA_UNROLL for (int i = 0; i < Result::kFragments; i++) {
      result.fragments[i].scale_rows({scale, scale});
      store_fragment(tile, to_operand<Element>(result.fragments[i]), Result::row(i), Result::col());
    }
  }

  FA_DEVICE StridedRows<Element> key_rows(const TensorRef& tensor) const {
    const Sequence& sequence = block_.sequence;
    return {
        tensor.at<Element>(sequence.kv_batch, sequence.k_start + block_.first_key, block_.kv_head),
        tensor.row_stride};
  }

  FA_DEVICE StridedRows<Element> query_rows(const TensorRef& tensor, const Step& step) const {
    const Sequence& sequence = block_.sequence;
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
  static FA_DEVICE u32 stats(int stage) { return at(kStatsOffset + stage * Stats::kBytes); }

  const Params& params_;
  const KeyBlock& block_;
};

}  // namespace fa::backward::portable
