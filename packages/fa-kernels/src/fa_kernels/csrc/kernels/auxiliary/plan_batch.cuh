// Decides, from the real lengths, how many ways to split the keys of each sequence.
//
// The rule is guided self-scheduling: an item may be as long as one CTA's share of the work that is
// left when its turn comes. So a long sequence is split wherever it lies in the batch, the early
// ones are not split at all, and the last items are short enough for all CTAs to end together.
// An even batch that only reads has no need of that, and is split only to fill one wave.
//
// It takes the place of start_ragged.cuh, so that a ragged batch needs no further launch.
#pragma once

#include "kernels/auxiliary/start_ragged.cuh"
#include "ptx/launch_order.cuh"
#include "schedule/batch_plan.cuh"
#include "tiles/cta_sum.cuh"

namespace fa::auxiliary {

// fa_kernels/problem/params.py reads it.
struct PlanBatchParams {
  StartRaggedParams start;
  int* plan;
  int rows_per_query, tile_rows;
  int ctas;    // of the forward kernel, that run at once
  int window;  // the most keys that a tile may see
  int max_splits;
  int max_split_tiles;  // of one head, counting each split: what the workspace has room for
  int split_cost;       // in keys, of a partial result and its merge; 0 if that is negligible
  int only_reads;       // whether memory alone limits the forward kernel
};

template <class Config, class Traits>
class PlanBatch {
 public:
  using Params = PlanBatchParams;
  static constexpr int kThreads = StartRagged<Config>::kThreads;
  static constexpr int kMinCtasPerSm = 1;
  static constexpr int kSharedBytes = kThreads / kWarpSize * sizeof(float);

  static FA_DEVICE void run(const Params& params) {
    ptx::let_next_kernel_start();
    if constexpr (Traits::varlen) StartRagged<Config>::template run<false>(params.start);
    if (ptx::cta_index() > 0) return;
    ptx::sync_cta();  // the offsets are written
    const PlanBatch planner{params};
    planner.write(planner.measure());
  }

 private:
  // Times are counted in keys. A tile takes about as long to read one as a full tile to multiply
  // it.
  static constexpr int kItemCost = 64;
  static constexpr float kShortestInOneWave = 256;
  static constexpr int kMaxDecodeRows = 64;

  struct Rule {
    float part_of_rest;  // how much of a CTA's share of the work that is left an item may take
    float shortest;      // item, in keys
    float finest;        // the same as a part of the whole share. It bounds the number of splits
    float spare_ctas;    // the part of the last wave that may stay idle at no cost
  };

  template <class T>
  using Sum = RunningSum<T, kThreads>;

  // Of one sequence.
  struct Load {
    Sequence sequence;
    int tiles, keys;
    bool is_prefill;

    FA_DEVICE float time() const { return float(tiles) * (keys + kItemCost); }
  };

  // Of the whole batch, for each CTA.
  struct Share {
    float time, shortest_item;
  };

  FA_DEVICE explicit PlanBatch(const Params& params)
      : params_(params), problem_(params.start.problem) {}

  FA_DEVICE int heads() const { return problem_.heads / params_.rows_per_query; }
  FA_DEVICE float per_cta(float per_head) const {
    return per_head * heads() * ptx::reciprocal(params_.ctas);
  }

  FA_DEVICE Load load_of(int batch) const {
    if (batch >= problem_.batch) return {};
    const Sequence sequence = Sequence::find<Traits>(problem_, batch);
    const int rows = sequence.seq_q * params_.rows_per_query;
    return {sequence, ceil_div(rows, params_.tile_rows), min(sequence.seq_k, params_.window),
            rows > kMaxDecodeRows};
  }

  // SMs that only read get unequal parts of the bandwidth, so their items must end earlier and get
  // shorter. But a few that stay idle leave their part to the others.
  FA_DEVICE Rule rule() const {
    return params_.only_reads ? Rule{0.75, 256, 1.0 / 32, 0.25} : Rule{1, 512, 1.0 / 16, 0};
  }

  // A batch with fewer tiles than CTAs is done in one wave, which shorter items would only spoil.
  FA_DEVICE Share measure() const {
    float time = 0, tiles = 0;
    FA_NO_UNROLL for (int batch = ptx::thread_index(); batch < problem_.batch; batch += kThreads) {
      const Load load = load_of(batch);
      time += load.time();
      tiles += load.tiles;
    }
    Sum<float> all_time, all_tiles;
    all_time.add(time);
    all_tiles.add(tiles);
    const float share = per_cta(all_time.total());
    if (all_tiles.total() * heads() <= params_.ctas) {
      return {share, ptx::max(share, kShortestInOneWave)};
    }
    const bool may_stay_whole = params_.only_reads || params_.split_cost > 0;
    if (may_stay_whole && fit_unsplit(all_tiles.total(), share + params_.split_cost)) {
      return {share, ptx::infinity()};
    }
    return {share, ptx::max(share * rule().finest, rule().shortest + 2 * params_.split_cost)};
  }

  // Whether the batch would end by that time even if all its tiles were as long as the longest.
  FA_DEVICE bool fit_unsplit(float tiles, float time) const {
    const float waves = ceil_div(int(tiles) * heads(), params_.ctas) - rule().spare_ctas;
    int too_long = 0;
    FA_NO_UNROLL for (int batch = ptx::thread_index(); batch < problem_.batch; batch += kThreads) {
      too_long += waves * (load_of(batch).keys + kItemCost) > time;
    }
    Sum<int> all;
    all.add(too_long);
    return all.total() == 0;
  }

  // Half of the SMs can keep the memory busy, so decoding rounds down and saves itself a wave. Nor
  // does one sequence get more than a wave of items, since the last would start too late.
  FA_DEVICE int splits_for(Load load, float item) const {
    const float splits =
        (load.keys + kItemCost) * ptx::reciprocal(ptx::max(item, per_cta(load.time())));
    return clamp(int(splits + (load.is_prefill ? 0.5f : 0.01f)), 1, params_.max_splits);
  }

  // A thread takes a sequence. The one after the last has no load, and so writes the totals.
  FA_DEVICE void write(Share share) const {
    const BatchPlan plan{params_.plan, problem_.batch};
    Sum<float> time;
    Sum<int> split_tiles, prefill_tickets, decode_tickets, partials, split_queries;
    for (int first = 0; first <= problem_.batch; first += kThreads) {
      const int batch = first + ptx::thread_index();
      const auto record = [&](BatchPlan::Row row, int value) {
        if (batch <= problem_.batch) ptx::store_global(plan.cell(row, batch), value);
      };
      const Load load = load_of(batch);
      const float left = share.time - per_cta(time.add(load.time()));
      int splits = splits_for(load, ptx::max(left * rule().part_of_rest, share.shortest_item));
      const int needed = splits > 1 ? splits * load.tiles : 0;
      if (split_tiles.add(needed) + needed > params_.max_split_tiles) splits = 1;

      const int tickets = heads() * load.tiles * splits;
      const int queries = splits > 1 ? load.sequence.seq_q : 0;
      record(BatchPlan::kPrefillTickets, prefill_tickets.add(load.is_prefill ? tickets : 0));
      record(BatchPlan::kDecodeTickets, decode_tickets.add(load.is_prefill ? 0 : tickets));
      record(BatchPlan::kSplitQueries, split_queries.add(queries));
      const BatchPlan::Entry entry{load.sequence, splits, partials.add(queries * splits)};
      if (batch < problem_.batch) ptx::store_global(plan.entries() + batch, entry);
    }
  }

  const Params& params_;
  const Problem& problem_;
};

}  // namespace fa::auxiliary
