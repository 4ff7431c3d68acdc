// The primitives that Hopper added, but for wgmma.
#include "ptx/bulk.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/reduce.cuh"

FA_DEVICE u32 make_barrier(int index, int arrivals) {
  const u32 barrier = shared_base() + 32768 + index * kMbarrierBytes;
  if (thread_index() == 0) {
    mbarrier_init(barrier, arrivals);
    mbarrier_init_fence();
  }
  sync_cta();
  return barrier;
}

FA_DEVICE void election(const Params& p) { put(p.a, thread_index(), int(elect_one())); }

FA_DEVICE void matrix_stores(const Params& p) {
  if (warp_index() == 0) {
    store_matrices(shared_base() + 16 * lane_index(), get<Chunk>(p.a, lane_index()).words);
  }
  sync_cta();
  from_shared(p.b, shared_base(), 16 * 32);
}

// One thread passes five values through one word, and each of the last 128 threads adds them up.
FA_DEVICE void phases(const Params& p) {
  const u32 full = make_barrier(0, 1), empty = make_barrier(1, 128);
  int sum = 0;
  for (int lap = 0; lap < 5; lap++) {
    if (thread_index() == 0) {
      mbarrier_wait(empty, lap % 2 ^ 1);
      store_shared(shared_base(), get<int>(p.a, lap));
      mbarrier_arrive(full);
    } else if (thread_index() >= 128) {
      mbarrier_wait(full, lap % 2);
      sum += load_shared<int>(shared_base());
      mbarrier_arrive(empty);
    }
  }
  put(p.b, thread_index(), sum);
}

// numbers holds the corner, and then the box's bytes. b is the box as it lies in shared memory.
FA_DEVICE void box_load(const Params& p) {
  const u32 full = make_barrier(0, 1);
  if (thread_index() == 0) {
    const BoxCorner corner = corner_at(p.load_map, p.numbers[0], p.numbers[1]);
    tma_prefetch_map(p.load_map.map);
    tma_prefetch(p.load_map.map, corner);
    mbarrier_arrive_expecting(full, p.numbers[2]);
    tma_load(shared_base(), p.load_map.map, corner, full);
  }
  mbarrier_wait(full, 0);
  from_shared(p.b, shared_base(), p.numbers[2]);
}

FA_DEVICE void box_store(const Params& p) {
  to_shared(shared_base(), p.b, p.numbers[2]);
  async_proxy_fence();
  sync_cta();
  if (thread_index() == 0) {
    tma_store(p.store_map.map, corner_at(p.store_map, p.numbers[0], p.numbers[1]), shared_base());
    tma_store_commit();
    tma_store_wait_read<0>();
  }
}

// Loads one run of a's rows into a tile, and stores the tile as another run of b's rows. Both carry
// an eviction hint.
FA_DEVICE void row_runs(const Params& p) {
  const u32 full = make_barrier(0, 1);
  if (thread_index() > 0) return;
  const SharedTile<fp16, 16, 128> tile{shared_base()};
  const sm90::RowRun from{p.numbers[0], p.numbers[1], p.numbers[2], p.numbers[3], Evict::first};
  const sm90::RowRun to{p.numbers[0], p.numbers[1], p.numbers[4], p.numbers[5], Evict::first};
  mbarrier_arrive_expecting(full, tile.kBytes);
  p.load_map.load<16>(tile, 0, from, full);
  mbarrier_wait(full, 0);
  for (int panel = 0; panel < tile.kPanels; panel++) {
    p.store_map.store<16>(to, panel * tile.kPanelCols, tile.panel(panel));
  }
  tma_store_commit();
  tma_store_wait_read<0>();
}

FA_DEVICE void wide_global_sums(const Params& p) {
  add_global(reinterpret_cast<float*>(p.a) + 4 * lane_index(), {float(thread_index()), 1, 2, 3});
}

// Each block adds numbers[0] bytes of a to b.
FA_DEVICE void bulk_sums(const Params& p) {
  const u32 full = make_barrier(0, 1), run = shared_base() + 16;
  if (thread_index() > 0) return;
  mbarrier_arrive_expecting(full, p.numbers[0]);
  bulk_load(run, p.a, p.numbers[0], full);
  mbarrier_wait(full, 0);
  bulk_add(reinterpret_cast<float*>(p.b), run, p.numbers[0]);
  tma_store_commit();
  tma_store_wait_read<0>();
}

// The blocks copy numbers[0] bytes of b, one after the other, each to the place behind its source.
FA_DEVICE void bulk_relay(const Params& p) {
  const u32 full = make_barrier(0, 1), run = shared_base() + 16;
  if (thread_index() > 0) return;
  int* const landed = reinterpret_cast<int*>(p.a);
  char* const source = reinterpret_cast<char*>(p.b) + cta_index() * p.numbers[0];
  await_count(landed, cta_index());
  global_proxy_fence();
  mbarrier_arrive_expecting(full, p.numbers[0]);
  bulk_load(run, source, p.numbers[0], full);
  mbarrier_wait(full, 0);
  bulk_store(source + p.numbers[0], run, p.numbers[0]);
  tma_store_commit();
  tma_store_wait<0>();
  if (read_count(landed) == cta_index()) count_up(landed);
}

// Each block of a cluster sends the other a word of a, once that one has reported room for it.
FA_DEVICE void exchange(const Params& p) {
  const u32 room = make_barrier(0, 1), full = make_barrier(1, 1);
  sync_cluster();
  if (thread_index() == 0) {
    mbarrier_arrive_expecting(full, sizeof(int));
    mbarrier_arrive_in_partner(room);
    mbarrier_wait(room, 0);
    send_to_partner(shared_base(), get<int>(p.a, cta_index()), full);
    mbarrier_wait(full, 0);
    const u32 word = load_shared<u32>(shared_base());
    put(p.b, cta_index(),
        Chunk{word, u32(cluster_size()), u32(cluster_rank()), shared_base() >> 24});
  }
  if (warp_index() == 0) {
    sync_warp();
    sync_cluster();
  }
}

// Block 1 loads numbers[0] bytes of a for both blocks of a cluster, and b holds them once for each.
FA_DEVICE void run_multicast(const Params& p) {
  const u32 full = make_barrier(0, 1);
  sync_cluster();
  if (thread_index() == 0) {
    mbarrier_arrive_expecting(full, p.numbers[0]);
    if (cluster_rank() == 1) bulk_multicast(shared_base(), p.a, p.numbers[0], full);
  }
  mbarrier_wait(full, 0);
  from_shared(p.b + cta_index() * p.numbers[0], shared_base(), p.numbers[0]);
  sync_cluster();
}

// As box_load, but block 1 loads for both, and b holds one box for each.
FA_DEVICE void box_multicast(const Params& p) {
  const u32 full = make_barrier(0, 1);
  sync_cluster();
  if (thread_index() == 0) {
    mbarrier_arrive_expecting(full, p.numbers[2]);
    const BoxCorner corner = corner_at(p.load_map, p.numbers[0], p.numbers[1]);
    if (cluster_rank() == 1) tma_multicast(shared_base(), p.load_map.map, corner, full);
  }
  mbarrier_wait(full, 0);
  from_shared(p.b + cta_index() * p.numbers[2], shared_base(), p.numbers[2]);
  sync_cluster();
}
