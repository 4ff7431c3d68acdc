// dQ = dS K, for the slab of dS that the main kernel has just written.
//
// A wide head leaves the main kernel registers for only 64 keys. Adding their share of dQ to a sum
// would move eight times the bytes of their dS, and takes longer than all five products. Here dQ
// stays in registers: each of two consumers has one tile of queries, and both read the same K.
#pragma once

#include "arch/sm90/matmul.cuh"
#include "arch/sm90/output_staging.cuh"
#include "arch/sm90/work_queue.cuh"
#include "attention/block_walk.cuh"
#include "kernels/backward/hopper/key_load.cuh"
#include "kernels/backward/sums.cuh"
#include "ptx/bulk.cuh"
#include "ptx/kernel.cuh"
#include "ptx/launch_order.cuh"
#include "schedule/ticket_counter.cuh"

namespace fa::backward::hopper {

using namespace sm90;

struct DqParams {
  RowMap k;    // boxes of a block's rows
  RowMap d_q;  // boxes of 16 rows
  Params common;
};

template <class Config, class Traits>
struct DqKernel {
  using Params = DqParams;
  using Element = typename Config::Element;
  static constexpr int kRows = kSlabTileRows, kWidth = kHeadWidth<Config, Traits>;
  static constexpr int kConsumers = 2, kConsumerWarps = kConsumers * kWarpgroupWarps, kStages = 4;

  using KTile = SharedTile<Element, kRows, kWidth>;
  using DsTile = SharedTile<Element, kRows, kRows>;  // transposed: rows are keys
  using DsPair = SharedTile<Element, kRows, kConsumers * kRows>;
  using KRing = Ring<KTile, kStages>;
  using DsRing = Ring<DsPair, kStages>;
  using Staging = OutputStaging<Element, 128>;
  using Sums = StripSums<Config::d_head, 4>;

  // Two tiles of queries of one head, against one split of the blocks that they visit.
  struct alignas(16) Item {
    int batch, head, first_tile;
    Range blocks;  // of either tile
    Range blocks_of[kConsumers];
    Addend addend_of[kConsumers];

    FA_DEVICE explicit operator bool() const { return blocks.size() > 0; }
  };
  using Queue = WorkQueue<Item, 2>;

  static constexpr int kStagingOffset = kStages * (kRows * Config::d_head * 2 + DsPair::kBytes);
  static constexpr int kQueueOffset = kStagingOffset + kConsumerWarps * Staging::kBytes;
  static constexpr int kKBarriers = kQueueOffset + Queue::kBytes;
  static constexpr int kDsBarriers = kKBarriers + KRing::kBarrierBytes;

  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kMinCtasPerSm = 1;
  static constexpr int kSharedBytes = kQueueOffset + 512;
  static_assert(kDsBarriers + DsRing::kBarrierBytes <= kSharedBytes);

  static FA_DEVICE void run(const Params& params) {
    DqKernel self{params};
    const int warp = ptx::warp_index();
    if (warp == 0 && ptx::elect_one()) {
      self.queue.init(kConsumerWarps + 2);
      self.k_ring.init(kConsumerWarps);
      self.ds_ring.init(kConsumerWarps);
      ptx::mbarrier_init_fence();
    }
    ptx::sync_cta();
    ptx::wait_for_previous_kernel();

    if (warp < kConsumerWarps) {
      ptx::grow_registers<216>();
      self.multiply_items(warp);
    } else {
      ptx::shrink_registers<72>();
      if (warp == kConsumerWarps) self.schedule_and_load_ds();
      if (warp == kConsumerWarps + 1) self.load_keys();
    }
  }

  const Params& params;
  const Problem& problem = params.common.problem;
  const Slab& slab = params.common.slab;
  Queue queue{ptx::shared_base() + kQueueOffset};
  DsRing ds_ring{ptx::shared_base(), ptx::shared_base() + kDsBarriers};
  KRing k_ring{ptx::shared_base() + DsRing::kBytes, ptx::shared_base() + kKBarriers};

 private:
  // Splits come in order, so a sum waits only for lower tickets. Within one, the last queries come
  // first: under a causal mask they have the most to do.
  FA_DEVICE Item item_of(int ticket) const {
    const int heads = slab.kv_heads.size() * problem.group;
    const int pairs = ceil_div(problem.seq_q, kConsumers * kRows);
    const int split = slab.blocks.begin / slab.split_blocks + ticket / (heads * pairs);
    const auto cell =
        in_sections(ticket % (heads * pairs), heads, pairs, params.common.section_stacks);
    const int head = slab.kv_heads.begin * problem.group + cell.stack;
    Item item{head / problem.heads, head % problem.heads, (pairs - 1 - cell.tile) * kConsumers};

    const Sequence sequence = Sequence::find<Traits>(problem, item.batch);
    FA_UNROLL for (int i = 0; i < kConsumers; i++) {
      const int first_query = (item.first_tile + i) * kRows;
      const Range all = walk_keys<kRows>(Visibility<Traits>{problem, sequence},
                                         {first_query, first_query + kRows}, item.head)
                            .steps();
      const Range own{max(all.begin, split * slab.split_blocks),
                      min(all.end, (split + 1) * slab.split_blocks)};
      if (first_query >= sequence.seq_q || own.size() <= 0) continue;
      item.blocks = {item ? item.blocks.begin : own.begin, own.end};
      item.blocks_of[i] = own;
      item.addend_of[i] = Addend::in_order(split - all.begin / slab.split_blocks,
                                           (all.end - 1) / slab.split_blocks - split);
    }
    return item;
  }

  FA_DEVICE Item take_item() const {
    const int tickets = params.common.tickets;
    while (true) {
      const int ticket = take_ticket(params.common.ticket_counter, tickets + ptx::cta_count());
      if (ticket >= tickets) return {};
      if (const Item item = item_of(ticket)) return item;
    }
  }

  FA_DEVICE void schedule_and_load_ds() {
    while (true) {
      Queue(queue).push(take_item());
      const Item item = queue.wait_for_front();
      if (!item) return;
      FA_NO_UNROLL for (int block = item.blocks.begin; block < item.blocks.end; block++)
        load_ds(item, block);
      queue.pop();
    }
  }

  FA_DEVICE void load_ds(const Item& item, int block) {
    const DsPair pair = ds_ring.acquire_empty();
    if (ptx::elect_one()) {
      const int tiles = item.blocks_of[0].contains(block) + item.blocks_of[1].contains(block);
      ptx::mbarrier_arrive_expecting(ds_ring.full_barrier(), tiles * DsTile::kBytes);
      FA_UNROLL for (int i = 0; i < kConsumers; i++) {
        if (!item.blocks_of[i].contains(block)) continue;
        const i64 tile =
            slab.tile_index(problem, item.batch, item.head, item.first_tile + i, block);
        ptx::bulk_load(pair.panel(i), slab.data + tile * DsTile::kBytes, DsTile::kBytes,
                       ds_ring.full_barrier(), ptx::Evict::first);
      }
    }
    ds_ring.advance();
  }

  FA_DEVICE void load_keys() {
    while (const Item item = queue.wait_for_front()) {
      const Sequence sequence = Sequence::find<Traits>(problem, item.batch);
      FA_NO_UNROLL for (int block = item.blocks.begin; block < item.blocks.end; block++) {
        load_key_block(params.k, problem.k, problem.d_head, k_ring,
                       Visibility<Traits>{problem, sequence}, item.head / problem.group,
                       block * kRows);
      }
      queue.pop();
    }
  }

  FA_DEVICE void multiply_items(int warp) {
    const int consumer = warp / kWarpgroupWarps;
    while (ptx::uniform(bool(queue.wait_for_front()))) {
      const Item item = queue.front();
      queue.pop();
      const Range own = consumer ? item.blocks_of[1] : item.blocks_of[0];
      const int steps = ptx::uniform(own.size());
      const int before = steps > 0 ? own.begin - item.blocks.begin : 0;

      Accumulator<kWidth> dq;
      skip(before);
      if (steps > 0) multiply_blocks(dq, consumer, steps);
      skip(item.blocks.size() - before - steps);
      if (steps > 0) deliver(dq, item, consumer ? item.addend_of[1] : item.addend_of[0], warp);
    }
    wait_for_staging();
  }

  FA_DEVICE void skip(int blocks) {
    FA_NO_UNROLL for (; blocks > 0; blocks--) {
      ds_ring.skip();
      k_ring.skip();
    }
  }

  // The other consumer's product runs while this one waits for its own, and for the next tiles.
  FA_DEVICE void multiply_blocks(Accumulator<kWidth>& dq, int consumer, int steps) {
    FA_NO_UNROLL for (int step = 0; step < steps; step++) {
      const DsTile ds{ds_ring.acquire().panel(consumer)};
      const KTile k = k_ring.acquire();
      ptx::wgmma_fence();
      FA_UNROLL for (int slice = 0; slice < kRows / kSliceCols; slice++) {
        ptx::wgmma<Element, true, true>(dq.values, row_slice(ds, slice), row_slice(k, slice),
                                        step > 0 || slice > 0);
      }
      ptx::wgmma_commit();
      await_products<0>(dq.values);
      ds_ring.release();
      k_ring.release();
    }
  }

  FA_DEVICE void deliver(Accumulator<kWidth>& dq, const Item& item, Addend addend, int warp) const {
    const int query = item.first_tile * kRows + warp * kFragmentRows;
    if (query >= problem.seq_q) return;
    if (!addend.starts || !addend.finishes) {
      const Sequence sequence = Sequence::find<Traits>(problem, item.batch);
      const i64 strip = strip_index<Traits, kFragmentRows>(problem, sequence, item.head, query);
      int* semaphore = params.common.dq_semaphores + strip * kQuerySemaphores<Config>;
      if (addend.waits_for > 0) ptx::await_count(semaphore, addend.waits_for);
      Sums(params.common.dq_sums, strip).contribute(addend, dq, 0);
      ptx::sync_warp();
      if (addend.signals && ptx::lane_index() == 0) ptx::count_up(semaphore);
    }
    if (!addend.finishes) return;
    dq.scale_rows({problem.scale, problem.scale});
    Staging(ptx::shared_base() + kStagingOffset + warp * Staging::kBytes)
        .store(params.d_q, {item.batch, item.head, query, problem.seq_q - query},
               to_operand<Element>(dq));
  }
};

}  // namespace fa::backward::hopper
