// The main kernel's work: blocks of keys, and for each the tiles of queries that see it.
//
// Where that gives too few work items, or too uneven ones, the host also cuts each block's work
// into parts, by query heads and by ranges of queries. The parts then sum their dK and dV in order.
// Where only the last wave is part empty, it cuts only a tail of a few KV heads.
#pragma once

#include "attention/block_walk.cuh"
#include "kernels/backward/sums.cuh"
#include "schedule/ticket_counter.cuh"

namespace fa::backward {

// One block of keys of one KV head, against some query tiles of some of the heads that share it.
struct alignas(16) KeyBlock {
  Sequence sequence;
  int kv_head;
  int first_key;
  Range tiles;  // empty if no query sees these keys
  Range heads;  // empty if there is no such work
  Addend dkv;

  FA_DEVICE explicit operator bool() const { return heads.size() > 0; }
  FA_DEVICE int steps() const { return tiles.size() * heads.size(); }
  FA_DEVICE int keys() const { return sequence.seq_k - first_key; }  // to the sequence's end

  // The rows of this block, counted from its first, that may be loaded.
  template <class Traits>
  FA_DEVICE Range rows_in_sight(const Problem& problem) const {
    return Visibility<Traits>{problem, sequence}.keys_in_sight() - first_key;
  }

  template <class Traits>
  FA_DEVICE i64 first_strip(const Problem& problem) const {
    return key_strip_index<Traits>(problem, sequence, kv_head, first_key);
  }
};

// One tile of queries of one head.
struct alignas(16) Step {
  i64 first_strip;  // in the dQ sums or, with dq_kernel, in the slab
  int rows;         // to the end of the sequence
  int head, first_query;
  int masked;
  Addend dq;
};

// With kStartsDq, the lowest key block that a tile sees starts its dQ sums, in place of the
// preprocess kernel. With kFinishesDq the highest finishes them, in place of the convert kernel.
template <class Config, class Traits, bool kStartsDq = false, bool kFinishesDq = false,
          bool kInSlabs = false>
struct Schedule {
  static constexpr int kQueries = Config::B_r, kKeys = Config::B_c;

  const Params& params;

  // A stack is one part of each key block of a KV head. Under a causal mask its first are longest.
  FA_DEVICE KeyBlock block_of(int ticket) const {
    if constexpr (kInSlabs) {
      return block_among(ticket, params.slab.kv_heads, params.slab.blocks, params.section_stacks);
    }
    auto numbering = TileNumbering<Traits>::of_keys(params.problem, kKeys);
    const int tail = Traits::varlen || Traits::program ? 0 : params.tail_kv_heads;
    if (tail) {
      const int blocks = ceil_div(params.problem.seq_k, kKeys),
                stacks = tail * params.parts.count();
      const int first = (params.problem.batch * kv_heads() - tail) * blocks;
      if (ticket >= first) return block_among(ticket - first, {0, tail}, {0, blocks}, stacks);
    }

    const Parts parts = tail ? Parts{1, 1} : params.parts;
    const int stacks = kv_heads() * parts.count();
    int section_stacks = params.section_stacks, first_block = 0;
    if constexpr (Traits::block_list) {
      const int global = global_blocks(), global_tickets = global * stacks * params.problem.batch;
      if (ticket < global_tickets) {
        numbering.tokens = global * kKeys;
        section_stacks = 1;
      } else {
        ticket -= global_tickets;
        numbering.tokens -= global * kKeys;
        first_block = global;
      }
    }
    TilePlace place = numbering.place_of(ticket, stacks, section_stacks, tail);
    place.tile += first_block;
    place.tiles += first_block;
    return place.exists() ? block_at(place, parts) : KeyBlock{};
  }

  // Every key block starts at its last tile, and takes all its heads before the next tile. Under a
  // causal mask they all then reach a tile together, find it in L2, and seldom wait for each other.
  FA_DEVICE Step first_step(const KeyBlock& block) const {
    return step_at(block, block.heads.begin, block.tiles.end - 1);
  }

  FA_DEVICE Step step_after(const KeyBlock& block, const Step& step) const {
    const int tile = walk_of(block).step_of(step.first_query / kQueries);
    const bool next_tile = step.head == block.heads.end - 1;
    return step_at(block, next_tile ? block.heads.begin : step.head + 1, tile - next_tile);
  }

  FA_DEVICE i64 stats_index(const KeyBlock& block, const Step& step) const {
    return strip_index<Traits, kQueries>(params.problem, block.sequence, step.head,
                                         step.first_query);
  }

 private:
  FA_DEVICE int kv_heads() const { return params.problem.heads / params.problem.group; }

  // Under a window with global keys, the first few blocks meet most queries, and the others few.
  // All wait for those long ones to add to dQ, so every stack's go ahead of the sections. This is
  // only an order, so one head's lists speak for all.
  FA_DEVICE int global_blocks() const {
    const Problem& problem = params.problem;
    const auto steps_of = [&](int block) {
      return ListWalk::in(problem.lists.of_blocks, 0, block, 0).steps().size();
    };
    const int usual = steps_of(problem.seq_k / (2 * kKeys));
    const int tiles = ceil_div(problem.seq_q, kQueries);
    if (usual == 0 || 3 * usual > tiles) return 0;
    int count = 0;
    FA_NO_UNROLL while (4 * steps_of(count) > 3 * tiles)
      count++;
    return count;
  }

  // Of some KV heads of a dense batch: all their first parts, then all their second, and so on.
  FA_DEVICE KeyBlock block_among(int ticket, Range heads, Range blocks, int section_stacks) const {
    const auto cell =
        in_sections(ticket, heads.size() * params.parts.count(), blocks.size(), section_stacks);
    const int head = heads.begin + cell.stack % heads.size(), part = cell.stack / heads.size();
    const int stack = part * kv_heads() + head % kv_heads();
    return block_at({head / kv_heads(), stack, blocks.begin + cell.tile}, params.parts);
  }

  FA_DEVICE KeyBlock block_at(TilePlace place, Parts parts) const {
    const Problem& problem = params.problem;
    const Sequence sequence = Sequence::find<Traits>(problem, place.batch);
    const Range keys{place.tile * kKeys, (place.tile + 1) * kKeys};
    if (keys.begin >= sequence.seq_k) return {};
    const int kv_head = place.stack % kv_heads(), part = place.stack / kv_heads();
    const Range seen =
        walk_queries<kQueries>(Visibility<Traits>{problem, sequence}, keys, kv_head).steps();

    // All key blocks cut the queries at the same places, and have the ranges that see them. A block
    // that no query sees keeps the first range, to write its zeros. Lists are not cut by queries.
    const int range_tiles = max(ceil_div(sequence.seq_q, kQueries * parts.by_queries), 1);
    const Range ranges{seen.begin / range_tiles, max(ceil_div(seen.end, range_tiles), 1)};
    const int range = part / parts.by_heads;
    if (!ranges.contains(range)) return {};

    const Range tiles{max(seen.begin, range * range_tiles),
                      min(seen.end, (range + 1) * range_tiles)};
    const Range group{kv_head * problem.group, (kv_head + 1) * problem.group};
    const Addend dkv = Addend::in_order(part - ranges.begin * parts.by_heads,
                                        ranges.end * parts.by_heads - 1 - part);
    return {sequence, kv_head, keys.begin, tiles, group.part(part % parts.by_heads, parts.by_heads),
            dkv};
  }

  FA_DEVICE auto walk_of(const KeyBlock& block) const {
    return walk_queries<kQueries>(Visibility<Traits>{params.problem, block.sequence},
                                  {block.first_key, block.first_key + kKeys}, block.kv_head);
  }

  // `tile` is a step of the block's walk.
  FA_DEVICE Step step_at(const KeyBlock& block, int head, int tile) const {
    const Visibility<Traits> visibility{params.problem, block.sequence};
    const Visit visit = walk_of(block).at(tile);
    const int first_query = visit.block * kQueries, index = block.first_key / kKeys;
    const auto walk =
        walk_keys<kKeys>(visibility, {first_query, first_query + kQueries}, block.kv_head);
    const int before = walk.visits_below(index);
    // Queries past the end need no mask: their stats make their weights zero.
    return {.first_strip = first_strip(block, head, first_query),
            .rows = block.sequence.seq_q - first_query,
            .head = head,
            .first_query = first_query,
            .masked = (Traits::block_list ? visit : walk.at(index)).masked,
            .dq = dq_addend(before, walk.steps().size() - 1 - before)};
  }

  FA_DEVICE i64 first_strip(const KeyBlock& block, int head, int first_query) const {
    if constexpr (kInSlabs) {
      return params.slab.tile_index(params.problem, block.sequence.batch, head,
                                    first_query / kQueries, block.first_key / kKeys) *
             (kKeys / kFragmentRows);
    }
    return strip_index<Traits, kFragmentRows>(params.problem, block.sequence, head, first_query);
  }

  // Unless the config is deterministic, the addends between the first and the last come in any
  // order.
  static FA_DEVICE Addend dq_addend(int before, int after) {
    const bool starts = kStartsDq && before == 0, finishes = kFinishesDq && after == 0;
    const int waits_for = Config::deterministic || finishes ? before : min(before, kStartsDq);
    return {waits_for, starts, finishes,
            after > 0 && (Config::deterministic || kFinishesDq || starts)};
  }
};

}  // namespace fa::backward
