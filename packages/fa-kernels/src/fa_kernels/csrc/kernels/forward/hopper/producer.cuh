// The warpgroup that feeds the consumers. Q, K and V have a warp each, so every load goes out as
// soon as its slot is free and none queues behind another. K is needed first, so its warp also
// decides what comes next.
#pragma once

#include "arch/sm90/tile_load.cuh"
#include "kernels/forward/hopper/params.cuh"
#include "kernels/forward/hopper/pipeline.cuh"
#include "kernels/forward/hopper/relay.cuh"
#include "schedule/ticket_counter.cuh"

namespace fa::forward::hopper {

template <class Config, class Traits, int kClusterSize>
class Producer {
  using Element = typename Config::Element;
  using Shared = Pipeline<Config, Traits>;
  using Scheduler = TileScheduler<Traits, Config::B_r, Config::B_c, kWarpgroupRows, kClusterSize>;
  // Q in shared memory holds its slot to the end of an item, so the next load is then urgent. But
  // where L2 is short of room, fetching early pushes out more than it brings.
  static constexpr bool kPrefetchesQ =
      !Config::q_in_registers && !Config::double_q && !Config::l2_hints;
  // A block within one page needs no lane for each box. Only a wide head's loads are that urgent.
  static constexpr bool kIsOneBox = kIsWide<Config> && Traits::page_rows == Config::B_c;
  // See wide_pipeline.cuh.
  static constexpr int kQColsInValueRing = kIsWide<Config> ? Shared::kRegisterQCols : 0;
  // A producer that gives its registers to the consumers has room for fewer addresses.
  static constexpr int kGatherPasses = Shared::kConsumers == 1 && !Traits::fp8_cache ? 8
                                       : Shared::kConsumers <= 2                     ? 4
                                                                                     : 2;
  static_assert(!Config::draw_tickets || Config::persistent, "draw_tickets needs persistent");

 public:
  FA_DEVICE explicit Producer(const Params& params) : params_(params) {}

  FA_DEVICE void run(int warp) {
    if (warp == 0) schedule_and_load_keys();
    if constexpr (Shared::kTransposesValues) {
      if (warp == 1) load_queries_and_values();
      if (warp >= 2) Relay<Config, Traits>::transpose_values(warp - 2);
    } else {
      if (warp == 1) load_queries();
      if constexpr (Traits::transposed_v) {
        if (warp == 2) load_transposed_values();
      } else {
        if (warp == 2) load_values();
      }
    }
  }

 private:
  // K or V.
  struct Source {
    const RowMap& map;
    const TensorRef& tensor;
    int cols;
    int sender;  // the CTA of a cluster that loads it
    Range parts;
    int first_col = 0;

    FA_DEVICE const KeyElement<Config, Traits>* row_at(KeyLocation at, int head) const {
      return tensor.at<const KeyElement<Config, Traits>>(at.batch, at.row, head) + first_col;
    }

    // Calls load(part) with the source of each slot that a block takes.
    template <class Load>
    FA_DEVICE void for_each_part(Load load) const {
      FA_UNROLL for (int part = parts.begin; part < parts.end; part++) {
        const int col = Shared::first_col(part);
        load(Source{map, tensor, cols - col, sender, parts, col});
      }
    }
  };

  FA_DEVICE Source keys() const {
    return {params_.k, params_.problem.k, params_.problem.d_head, cluster_.kKeySender,
            Shared::kKeyParts};
  }

  FA_DEVICE Source values() const {
    return {params_.v, params_.problem.v, params_.problem.d_value, cluster_.kValueSender,
            Shared::kValueParts};
  }

  FA_DEVICE Scheduler scheduler() const { return {params_.problem, params_.schedule}; }

  FA_DEVICE void schedule_and_load_keys() {
    auto ring = Shared::k_inbox();
    int ticket = ptx::cta_index();
    for (int wave = 1; ticket < scheduler().tickets(); wave++) {
      FA_NO_UNROLL for (int member = 0; member < scheduler().tiles_on(ticket); member++) {
        const Work work = scheduler().work(ticket, member);
        if (!work) continue;
        queue_.push_tile(params_.problem, work);
        load_blocks(keys(), ring, work);
      }
      if constexpr (!Config::persistent) break;
      ticket = next_ticket(wave);
    }
    queue_.push({});
  }

  FA_DEVICE int next_ticket(int wave) const {
    constexpr bool kMayBeDynamic = Config::draw_tickets || Traits::varlen || Traits::split_kv;
    const int ctas = ptx::cta_count();
    if (kMayBeDynamic && params_.schedule.ticket_counter) {
      if constexpr (kClusterSize == 1) return ctas + take_next();
      const int taken = cluster_.share_ticket((wave - 1) % 2, [&] { return take_next(); });
      return ctas + 2 * taken + ptx::cluster_rank();
    }
    // Each wave starts one cluster further on, or the same CTAs would get all the low tiles.
    return wave * ctas + (ptx::cta_index() + wave * kClusterSize) % ctas;
  }

  // The first wave is static, and each ticket that a CTA or cluster finishes leads to one take.
  FA_DEVICE int take_next() const {
    return take_ticket(params_.schedule.ticket_counter, scheduler().tickets() / kClusterSize);
  }

  FA_DEVICE void load_values() {
    auto ring = Shared::v_inbox();
    while (const Work work = queue_.wait_for_front().work) {
      if constexpr (kQColsInValueRing > 0) load_q(ring, work, 0, 0);
      load_blocks(values(), ring, work);
      queue_.pop();
    }
  }

  // Each block lies in global memory just as wgmma wants it in shared memory.
  FA_DEVICE void load_transposed_values() {
    const Problem& problem = params_.problem;
    auto ring = Shared::v_ring();
    using Tile = decltype(ring.slot());
    while (const Work work = queue_.wait_for_front().work) {
      const i64 head = i64(work.sequence.batch) * (problem.heads / problem.group) +
                       work.kv_head<Traits>(problem);
      FA_NO_UNROLL for (int block = work.steps.end - 1; block >= work.steps.begin; block--) {
        const u8* from = params_.transposed_v + Tile::offset_of(head, problem.seq_k, block);
        if constexpr (kClusterSize == 1) {
          load_bytes(from, ring);
        } else {
          cluster_.load_bytes(cluster_.kValueSender, from, ring);
        }
      }
      queue_.pop();
    }
  }

  FA_DEVICE void load_queries() {
    load_queries_then([](const Work&) {});
  }

  // With FP8 two warps transpose V, and so these share one.
  FA_DEVICE void load_queries_and_values() {
    auto ring = Shared::v_inbox();
    load_queries_then([&](const Work& work) { load_blocks(values(), ring, work); });
  }

  template <class Then>
  FA_DEVICE void load_queries_then(Then then) {
    constexpr int kRings = Config::B_r / kWarpgroupRows;
    typename Shared::QRing rings[kRings];
    FA_UNROLL for (int i = 0; i < kRings; i++)
      rings[i] = Shared::q_ring(i);
    while (const Work work = queue_.wait_for_front().work) {
      FA_UNROLL for (int i = 0; i < kRings; i++) {
        if (i * kWarpgroupRows >= work.rows) break;
        load_q(rings[i], work, i * kWarpgroupRows, kQColsInValueRing);
      }
      then(work);
      queue_.pop();
    }
  }

  template <class Ring>
  FA_DEVICE void load_q(Ring& ring, const Work& work, int offset, int first_col) const {
    const Problem& problem = params_.problem;
    if constexpr (Shared::kGathersQ) {
      if constexpr (kIsWide<Config>) {
        if (problem.group % kWarpgroupRows == 0) return load_heads(ring, work, first_col);
      }
      start_gather<2>(ring, problem.d_head - first_col, [&](int round) {
        const int row = offset + round * kWarpSize + ptx::lane_index();
        const bool exists = work.first_row + row < work.sequence.seq_q * problem.group;
        return exists ? work.packed_q<const Element>(problem, row) + first_col : nullptr;
      });
    } else {
      RowRun rows = query_run<Config>(work, offset);
      rows.first_col = first_col;
      using Tile = decltype(ring.slot());
      if (kPrefetchesQ && ptx::elect_one()) params_.q.template prefetch<Tile>(rows);
      load_tile(params_.q, ring, rows);
    }
  }

  // A packed tile that lies within one query is a box after all, whose rows are heads. A wide tile
  // would take long to gather, and its slot is busy to the end of the item before.
  template <class Ring>
  FA_DEVICE void load_heads(Ring& ring, const Work& work, int first_col) const {
    const int group = params_.problem.group, query = work.sequence.q_start + work.first_row / group;
    const RowRun heads{work.sequence.batch,
                       query,
                       work.head * group + work.first_row % group,
                       kWarpgroupRows,
                       evict_hint<Config>(false),
                       first_col};
    if (ptx::elect_one()) params_.q.template prefetch<decltype(ring.slot())>(heads);
    load_tile(params_.q, ring, heads);
  }

  template <class Ring>
  FA_DEVICE void load_blocks(Source source, Ring& ring, const Work& work) {
    if constexpr (Shared::kGathersKeys) return gather_blocks(source, ring, work);
    const Sequence& sequence = work.sequence;
    const Range in_sight = Visibility<Traits>{params_.problem, sequence}.keys_in_sight();
    const int kv_head = work.kv_head<Traits>(params_.problem);
    const int shared_keys = keys_shared_with_other_tiles(work);
    const auto walk = work.walk<Traits, Config::B_c>(params_.problem, 0, work.rows);
    walk.for_each(work.steps, [&](Visit visit) {
      const int key = visit.block * Config::B_c;
      const Range rows = in_sight - key;
      source.for_each_part([&](Source part) {
        if (kBoundedLeft<Traits> && rows.begin > 0 && rows.size() > 0) {
          gather_tile(ring, rows, part.cols, [&](int row) {
            return part.row_at(sequence.locate_key<Traits>(params_.problem, key + row), kv_head);
          });
        } else if constexpr (Traits::page_rows > 1 && !kIsOneBox) {
          load_pages(part, ring, sequence, kv_head, {key, in_sight.end},
                     evict_hint<Config>(key < shared_keys));
        } else {
          const bool has_page = Traits::page_rows == 0 || rows.end > 0;
          RowRun run = has_page ? key_run(sequence, kv_head, key, rows.end) : RowRun{};
          run.evict = evict_hint<Config>(key < shared_keys);
          run.first_col = part.first_col;
          if constexpr (kClusterSize == 1) {
            load_tile(part.map, ring, run);
          } else {
            cluster_.load_tile(part.sender, part.map, ring, run);
          }
        }
      });
      if constexpr (Config::prefetch_blocks > 0) {
        const int step = visit.step - Config::prefetch_blocks;
        if (step < work.steps.begin) return;
        const int ahead = walk.at(step).block * Config::B_c;
        if (ahead < in_sight.begin) return;
        prefetch_block<decltype(ring.slot())>(source, sequence, kv_head, ahead);
      }
    });
  }

  // Brings a whole block as far as L2. One lane takes each box.
  template <class Tile>
  FA_DEVICE void prefetch_block(Source source, const Sequence& sequence, int kv_head,
                                int key) const {
    using Box =
        SharedTile<Element, (Traits::page_rows > 1 ? Traits::page_rows : Config::B_c), Tile::kCols>;
    if (kClusterSize == 2 && ptx::cluster_rank() != source.sender) return;
    const int row = Box::kRows < Config::B_c ? ptx::lane_index() * Box::kRows : 0;
    if (row >= Config::B_c) return;
    RowRun run = key_run(sequence, kv_head, key + row, Box::kRows);
    if (Box::kRows == Config::B_c && !ptx::elect_one()) return;
    source.for_each_part([&](Source part) {
      run.first_col = part.first_col;
      part.map.template prefetch<Box>(run);
    });
  }

  // Each row is looked up in the block table, a step ahead, or that latency would limit the rate.
  template <class Ring>
  FA_DEVICE void gather_blocks(Source source, Ring& ring, const Work& work) const {
    const Problem& problem = params_.problem;
    const Range in_sight = Visibility<Traits>{problem, work.sequence}.keys_in_sight();
    const int kv_head = work.kv_head<Traits>(problem);
    const auto walk = work.walk<Traits, Config::B_c>(problem, 0, work.rows);
    const auto key_of = [](Visit visit, int round) {
      return visit.block * Config::B_c + round * kWarpSize + ptx::lane_index();
    };
    struct Pages {
      int of_round[ceil_div(Config::B_c, kWarpSize)];
    };
    const auto look_up = [&](int step) {
      Pages pages = {};
      if (in_sight.size() <= 0) return pages;
      FA_UNROLL for (int round = 0; round * kWarpSize < Config::B_c; round++) {
        // Clamped, because a branch would make each round's division wait for the one before.
        const int key = clamp(key_of(walk.at(step), round), in_sight.begin, in_sight.end - 1);
        pages.of_round[round] = work.sequence.page_of(problem, key);
      }
      return pages;
    };
    Pages next = look_up(work.steps.end - 1);
    walk.for_each(work.steps, [&](Visit visit) {
      const Pages pages = next;
      if (visit.step > work.steps.begin) next = look_up(visit.step - 1);
      source.for_each_part([&](Source part) {
        start_gather<kGatherPasses>(ring, part.cols, [&](int round) {
          const int key = key_of(visit, round);
          const KeyLocation at{pages.of_round[round], work.sequence.row_in_page(problem, key)};
          const auto* row = part.row_at(at, kv_head);
          return in_sight.contains(key) ? row : nullptr;
        });
      });
    });
  }

  // Marking keys to leave L2 first spares what other kernels left there. But it slows a long stream
  // down by 6%, so a launch that packs heads does it only if it is over in one short wave.
  FA_DEVICE bool is_brief(const Work& work) const {
    constexpr int kMaxBytes = 600 << 10;  // of K, for each CTA
    constexpr int kMaxSteps = kMaxBytes / decltype(Shared::k_inbox().slot())::kBytes;
    return work.steps.size() <= kMaxSteps && scheduler().tickets() <= ptx::cta_count();
  }

  // Only a head's bottom tile has keys to itself: those that the row above it cannot see.
  FA_DEVICE int keys_shared_with_other_tiles(const Work& work) const {
    const Sequence& sequence = work.sequence;
    const int packed = rows_per_query<Traits>(params_.problem);
    const bool is_bottom = work.first_row + work.rows >= sequence.seq_q * packed;
    if (!is_bottom || params_.problem.group > packed) return sequence.seq_k;
    if constexpr (Traits::pack_gqa)
      return work.first_row == 0 && is_brief(work) ? 0 : sequence.seq_k;
    return Visibility<Traits>{params_.problem, sequence}.keys_of(work.first_row - 1).end;
  }

  // A block from the start of `keys`. One lane takes each box, and looks up its page while the slot
  // is still busy.
  template <class Ring>
  FA_DEVICE void load_pages(Source source, Ring& ring, const Sequence& sequence, int kv_head,
                            Range keys, ptx::Evict evict) {
    static_assert(Config::B_c % Traits::page_rows == 0, "page_rows must divide B_c");
    const int row = ptx::lane_index() * Traits::page_rows;
    const bool has_box = row < Config::B_c;
    const bool has_keys = has_box && row < keys.size();
    RowRun rows =
        has_keys ? key_run(sequence, kv_head, keys.begin + row, keys.size() - row) : RowRun{};
    rows.evict = evict;
    rows.first_col = source.first_col;
    const RowMap& map = source.map;
    if constexpr (kClusterSize == 2) {
      return cluster_.fill(source.sender, ring, [&](auto tile) {
        if (has_box) map.multicast<Traits::page_rows>(tile, row, rows, ring.full_barrier());
      });
    }
    const auto tile = ring.acquire_empty();
    if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(ring.full_barrier(), tile.kBytes);
    ptx::sync_warp();
    if (has_box) map.load<Traits::page_rows>(tile, row, rows, ring.full_barrier());
    ring.advance();
  }

  FA_DEVICE RowRun key_run(const Sequence& sequence, int kv_head, int key, int count) const {
    const KeyLocation first = sequence.locate_key<Traits>(params_.problem, key);
    return {first.batch, kv_head, first.row, count};
  }

  const Params& params_;
  decltype(Shared::cluster()) cluster_ = Shared::cluster();
  typename Shared::Queue queue_ = Shared::queue();
};

}  // namespace fa::forward::hopper
