// The first kernel: one warp for each strip of queries writes its RowStats, and zeroes what needs
// it.
#pragma once

#include "arch/sm80/tile_copy.cuh"
#include "arch/sm80/warp_matmul.cuh"
#include "attention/block_walk.cuh"
#include "attention/score_modifier.cuh"
#include "kernels/backward/folded_stats.cuh"
#include "kernels/backward/sums.cuh"
#include "ptx/kernel.cuh"
#include "ptx/launch_order.cuh"

namespace fa::backward {

// The config's fields are the main kernel's, which reads the stats in whole tiles.
template <class Config, class Traits>
struct Preprocess {
  using Params = backward::Params;
  using Element = typename Config::Element;
  using HeadTile = SharedTile<Element, kFragmentRows, Config::d_head>;
  using ValueTile = SharedTile<Element, kFragmentRows, kValueWidth<Config, Traits>>;
  using Copy = sm80::TileCopy<kWarpSize>;

  static constexpr int kThreads = kWarpSize;
  static constexpr int kMinCtasPerSm = 16 / kHalves<Config>;
  static constexpr int kSharedBytes = 2 * HeadTile::kBytes;

  static FA_DEVICE void run(const Params& params) {
    const Problem& problem = params.problem;
    ptx::let_next_kernel_start();
    if (params.is_cut()) clear_key_semaphores(params);
    const Strip strip = Strip::of_this_cta<Traits, Config::B_r>(problem);
    if (strip.first_query < 0) return;
    if (strip.first_query >= ceil_div(strip.sequence.seq_q, Config::B_r) * Config::B_r) return;
    Preprocess{params, strip}.write_stats();
  }

  const Params& params;
  Strip strip;

 private:
  // From here up, the rounding of a log-sum-exp would show in the weights. Far above, it no longer
  // even tells how many keys share the maximum.
  static constexpr float kHugeLse = 2048;

  // A folded shift is divided by the scale, and must be finite: the other product takes it times 0.
  static constexpr bool kFolds = kFoldsStats<Config, Traits>;
  static constexpr float kMinFoldedScale = 0x1p-64f, kMaxFoldedShift = 0x1p32f;

  struct Normalizer {
    PerRow<float> reference, shift;
  };

  FA_DEVICE void write_stats() const {
    const Problem& problem = params.problem;
    const ValueTile o{ptx::shared_base()}, d_o{o.address + HeadTile::kBytes};
    request_rows(o, problem.o, problem.d_value);
    request_rows(d_o, params.d_o, problem.d_value);
    const PerRow<float> lse = load_column(problem.lse, -ptx::infinity());
    const PerRow<float> d_lse = load_column(params.d_lse, 0);
    if (strip.rows() > 0) prepare_dq();
    Copy::await();
    const PerRow<float> dots = row_dots(o, d_o);

    const auto is_huge = [](float x) { return ptx::abs(x) > kHugeLse && x != -ptx::infinity(); };
    const bool huge = ptx::any_lane(is_huge(lse[0]) || is_huge(lse[1]) ||
                                    (kFolds && problem.scale < kMinFoldedScale));
    const Normalizer normalizer =
        huge ? recompute_normalizer() : Normalizer{{}, {lse[0] * kLog2E, lse[1] * kLog2E}};

    RowStats& stats = params.stats[index<Config::B_r>()];
    if (ptx::lane_index() == 0) ptx::store_global(&stats.has_references, int(huge));
    if (lane_column() != 0) return;
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      const int row = lane_row(r);
      const bool has_weights = lse[r] != -ptx::infinity();
      float shift = has_weights ? normalizer.shift[r] : ptx::infinity();
      float delta = has_weights ? dots[r] - d_lse[r] : 0;
      if constexpr (Traits::dropout) {
        shift -= ptx::log2(problem.dropout_scale);
        delta /= problem.dropout_scale;
      }
      if constexpr (kFolds) write_terms(row, shift, delta, huge);
      ptx::store_global(&stats.entry(stats.shift, row), kFolds && !huge ? 0 : shift);
      ptx::store_global(&stats.entry(stats.delta, row), delta);
      ptx::store_global(&stats.entry(stats.reference, row), normalizer.reference[r]);
      // A sink is a key whose value is zero, so its dS is P * (0 - delta).
      if (Traits::sinks && row < strip.rows()) {
        const float weight = ptx::exp2(sink_above(normalizer.reference[r]) - shift);
        ptx::store_global(strip.row_of<float>(params.sink_terms, row), -weight * delta);
      }
    }
  }

  FA_DEVICE void write_terms(int row, float shift, float delta, bool huge) const {
    const float finite = shift > kMaxFoldedShift ? kMaxFoldedShift : shift;
    const float folded = huge ? 0 : -finite / ScoreModifier<Traits>::scale_log2(params.problem);
    const StatTerms terms{StatTerms::Terms::of(folded, huge), StatTerms::Terms::of(-delta)};
    ptx::store_global(params.stat_terms + index<Config::B_r>() * kFragmentRows + row, terms);
  }

  template <int kPaddedRows>
  FA_DEVICE i64 index() const {
    return strip_index<Traits, kPaddedRows>(params.problem, strip.sequence, strip.head,
                                            strip.first_query);
  }

  template <class Tile>
  FA_DEVICE void request_rows(Tile tile, const TensorRef& tensor, int cols) const {
    Copy::request(tile, sm80::StridedRows{strip.row_of<const Element>(tensor), tensor.row_stride},
                  sm80::Extent{strip.rows(), cols});
  }

  FA_DEVICE PerRow<float> load_column(const TensorRef& tensor, float otherwise) const {
    PerRow<float> column;
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      const bool exists = tensor.data && lane_row(r) < strip.rows();
      column[r] = exists ? ptx::load_global(strip.row_of<float>(tensor, lane_row(r))) : otherwise;
    }
    return column;
  }

  static FA_DEVICE void clear_key_semaphores(const Params& params) {
    const Problem& problem = params.problem;
    const int strips = TileNumbering<Traits>::of_keys(problem, kFragmentRows).count();
    int kv_heads = problem.heads / problem.group;
    if (params.tail_kv_heads) kv_heads = min(kv_heads, params.tail_kv_heads);
    const i64 count = i64(strips) * kv_heads * kKeySemaphores<Config>;
    const i64 thread = i64(ptx::cta_index()) * kThreads + ptx::thread_index();
    FA_NO_UNROLL for (i64 i = thread; i < count; i += i64(ptx::cta_count()) * kThreads)
      ptx::store_global(params.dkv_semaphores + i, 0);
  }

  // The main kernel may start and finish the sums itself, but only of tiles that see a key.
  FA_DEVICE void prepare_dq() const {
    constexpr int kSemaphores = kQuerySemaphores<Config>;
    const i64 own = index<kFragmentRows>();
    if (params.dq_semaphores && ptx::lane_index() < kSemaphores) {
      ptx::store_global(params.dq_semaphores + own * kSemaphores + ptx::lane_index(), 0);
    }
    const int top = strip.first_query / Config::B_r * Config::B_r;
    const Visibility<Traits> visibility{params.problem, strip.sequence};
    const bool visited = walk_keys<Config::B_c>(visibility, {top, top + Config::B_r},
                                                strip.head / params.problem.group)
                             .steps()
                             .size() > 0;
    if (Config::fused_convert && !visited) {
      FA_UNROLL for (int half = 0; half < kHalves<Config>; half++)
        clear_dq(half * kHalfWidth);
    } else if (!Config::late_clear || !visited) {
      StripSums<Config::d_head, 1>(params.dq_sums, own).clear();
    }
  }

  FA_DEVICE void clear_dq(int first_col) const {
    const int col = first_col + ptx::lane_index() * kChunkElements<Element>;
    FA_NO_UNROLL for (int row = 0; row < min(strip.rows(), kFragmentRows); row++) {
      if (col >= params.problem.d_head) break;
      ptx::store_global(reinterpret_cast<Chunk*>(strip.row_of<Element>(params.d_q, row) + col),
                        Chunk{});
    }
  }

  // The diagonal of a b^T. The tensor cores round it just as they will round dP, so that dP - delta
  // is exactly 0 where a query's output is a copy of one value.
  static FA_DEVICE PerRow<float> row_dots(ValueTile a, ValueTile b) {
    Accumulator<kFragmentRows> product[1];
    sm80::multiply_rows<Element>(product, sm80::RowsOf{a}, sm80::RowsOf{b});
    PerRow<float> dots{};
    product[0].for_each([&](float value, int r, int c) {
      if (lane_column() + product[0].column_offset(c) == lane_row(r)) dots[r] = value;
    });
    return {quad_sum(dots[0]), quad_sum(dots[1])};
  }

  // The sink's logit less that of a score, in log2 units.
  FA_DEVICE float sink_above(float score) const {
    const float sink = ptx::load_global(params.problem.sinks + strip.head) * kLog2E;
    return sink - score * ScoreModifier<Traits>::scale_log2(params.problem);
  }

  // The slow way, for huge logits: each row's true maximum, and its sum of weights from there.
  FA_DEVICE Normalizer recompute_normalizer() const {
    const Problem& problem = params.problem;
    const Sequence& sequence = strip.sequence;
    const PerRow<int> queries{strip.first_query + lane_row(0), strip.first_query + lane_row(1)};
    const auto mask = mask_keys(Visibility<Traits>{problem, sequence}, queries);
    const ScoreModifier<Traits> modifier(problem, sequence, strip.head);
    const RowModifiers<Traits> modifiers{{modifier, modifier}, queries};
    const float scale = modifier.scale_log2(problem);
    const HeadTile q{ptx::shared_base()}, k{q.address + HeadTile::kBytes};

    ptx::sync_warp();
    request_rows(q, problem.q, problem.d_head);
    PerRow<float> peak{-ptx::infinity(), -ptx::infinity()}, total{};
    Normalizer normalizer{};
    for (int block = 0; block * kFragmentRows < sequence.seq_k; block++) {
      const int key = block * kFragmentRows;
      const Element* keys = problem.k.at<const Element>(sequence.kv_batch, sequence.k_start + key,
                                                        strip.head / problem.group);
      Copy::request(k, sm80::StridedRows{keys, problem.k.row_stride},
                    sm80::Extent{sequence.seq_k - key, problem.d_head});
      Copy::await();
      Accumulator<kFragmentRows> scores[1];
      sm80::multiply_rows<Element>(scores, sm80::RowsOf{q}, sm80::RowsOf{k});
      ptx::sync_warp();
      const Visit visit{block, block, true};
      modifiers.apply(problem, scores[0], visit,
                      modifiers.template prepare<kFragmentRows>(problem, visit));
      mask.apply(scores[0], key);

      const PerRow<float> block_peak = scores[0].row_max();
      FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
        if (block_peak[r] <= peak[r]) continue;
        total[r] *= ptx::exp2((peak[r] - block_peak[r]) * scale);
        peak[r] = normalizer.reference[r] = block_peak[r];
      }
      scores[0].for_each([&](float score, int r, int) {
        total[r] += ptx::exp2((score - normalizer.reference[r]) * scale);
      });
    }
    Copy::await();  // Q is still on its way if there are no keys

    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      float& shift = normalizer.shift[r] = ptx::log2(quad_sum(total[r]));
      if constexpr (Traits::sinks) {
        const float sink = sink_above(normalizer.reference[r]);
        shift = ptx::max(shift, sink) + ptx::log2(1 + ptx::exp2(-ptx::abs(shift - sink)));
      }
    }
    return normalizer;
  }
};

}  // namespace fa::backward
