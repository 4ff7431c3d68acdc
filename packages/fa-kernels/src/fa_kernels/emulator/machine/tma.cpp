// TMA. Everything happens as late as it may: a load lands when its mbarrier is waited for, and a
// store reads shared memory and writes global memory at the waits for those, or when its CTA ends.
#include "machine/internals.h"
#include "machine/partner.h"

namespace fa::emulator {

namespace {

constexpr int kBoxAlignment = 128;
constexpr int kBoxRank = 4;  // of the instructions in ptx/tma.cuh

const TensorMapFields& fields_of(const void* map) {
  require_hopper("TMA");
  const Launch& launch = grid().launch;
  if (map < launch.params || map >= launch.params + launch.params_bytes) {
    fault(kIllegal, "uses a copy of a tensor map; TMA needs the one in the kernel's parameters");
  }
  const auto& fields = *static_cast<const TensorMapFields*>(map);
  if (fields.rank != kBoxRank) {
    fault(kIllegal, "uses a tensor map of %u dimensions in an instruction for 4", fields.rank);
  }
  return fields;
}

// Appends a row of chunks, of which only the bytes in [begin, end) exist in global memory.
void append_row(std::vector<Piece>& pieces, const char* verb, char* global, u32 shared, int bytes,
                i64 begin, i64 end, u32 swizzle_bytes) {
  if (begin < end) check_global(verb, global + begin, end - begin, kChunkBytes);
  for (int offset = 0; offset < bytes; offset += kChunkBytes) {
    const u32 present = offset < begin ? 0 : std::clamp<i64>(end - offset, 0, kChunkBytes);
    pieces.push_back({global + offset, swizzle(shared + offset, swizzle_bytes), present});
  }
}

std::vector<Piece> box_pieces(const char* verb, const TensorMapFields& map, const int* corner,
                              u32 shared) {
  const i64 element_bytes = map.strides[0], row_bytes = map.box[0] * element_bytes;
  if (map.swizzle_bytes && row_bytes != map.swizzle_bytes) {
    fault(kIllegal, "copies a box narrower than its swizzle, which the emulator does not model");
  }
  int rows = 1;
  for (int axis = 1; axis < kBoxRank; axis++) rows *= map.box[axis];
  block().shared.check_address(shared, rows * row_bytes, kBoxAlignment);

  const i64 left = corner[0] * element_bytes;
  const i64 begin = std::max<i64>(-left, 0);
  const i64 end = std::min<i64>(map.dims[0] * element_bytes - left, row_bytes);
  std::vector<Piece> pieces;
  pieces.reserve(rows * row_bytes / kChunkBytes);
  for (int row = 0; row < rows; row++) {
    u64 address = map.address + left;  // wraps around at 2^64, as on the GPU
    bool inside = true;
    for (u32 axis = 1, rest = row; axis < kBoxRank; rest /= map.box[axis++]) {
      const i64 index = i64(corner[axis]) + rest % map.box[axis];
      inside &= u64(index) < map.dims[axis];
      address += index * map.strides[axis];
    }
    append_row(pieces, verb, reinterpret_cast<char*>(address), shared + row * row_bytes, row_bytes,
               begin, inside ? end : 0, map.swizzle_bytes);
  }
  return pieces;
}

std::vector<Piece> run_pieces(const char* verb, const void* global, u32 shared, int bytes) {
  require_hopper("cp.async.bulk");
  if (bytes <= 0 || bytes % kChunkBytes) {
    fault(kMisaligned, "makes a bulk copy of %d bytes, which must be a multiple of 16", bytes);
  }
  std::vector<Piece> pieces;
  append_row(pieces, verb, static_cast<char*>(const_cast<void*>(global)), shared, bytes, 0, bytes,
             0);
  return pieces;
}

void begin_store(std::vector<Piece> pieces, bool add) {
  for (const Piece& piece : pieces) block().shared.begin_async_read(piece.shared, warp().clock);
  lane().stores.push_back({std::move(pieces), add});
  lane().store_groups.issue();
}

void read_source(BulkStore& store) {
  for (const Piece& piece : store.pieces) {
    const char* source = block().shared.end_async_read(piece.shared, warp().index);
    std::memcpy(&store.data.emplace_back(), source, kChunkBytes);
  }
}

void write_destination(const BulkStore& store) {
  for (std::size_t i = 0; i < store.pieces.size(); i++) {
    const Piece& piece = store.pieces[i];
    float values[kChunkBytes / sizeof(float)];
    std::memcpy(values, &store.data[i], kChunkBytes);
    for (std::size_t n = 0; store.add && n < piece.bytes / sizeof(float); n++) {
      values[n] += reinterpret_cast<float*>(piece.global)[n];
    }
    std::copy_n(reinterpret_cast<char*>(values), piece.bytes, piece.global);
  }
}

void write_stores(Lane& owner, std::size_t due) {
  while (owner.stores_written < due) write_destination(owner.stores[owner.stores_written++]);
}

}  // namespace

void tma_check_map(const void* map) { fields_of(map); }

void tma_load(u32 destination, const void* map, const int* corner, u32 barrier) {
  load_at_wait(barrier, box_pieces("reads", fields_of(map), corner, destination));
}

void tma_multicast(u32 destination, const void* map, const int* corner, u32 barrier) {
  require_partner("a multicast");
  tma_load(destination, map, corner, barrier);
  in_partner([&] { tma_load(in_other_rank(destination), map, corner, in_other_rank(barrier)); });
}

void tma_store(const void* map, const int* corner, u32 source) {
  if (*std::min_element(corner, corner + kBoxRank) < 0) {
    fault(kIllegal, "stores a box whose corner has a negative coordinate");
  }
  begin_store(box_pieces("writes", fields_of(map), corner, source), false);
}

void bulk_load(u32 destination, const void* source, int bytes, u32 barrier) {
  load_at_wait(barrier, run_pieces("reads", source, destination, bytes));
}

void bulk_multicast(u32 destination, const void* source, int bytes, u32 barrier) {
  require_partner("a multicast");
  bulk_load(destination, source, bytes, barrier);
  in_partner([&] { bulk_load(in_other_rank(destination), source, bytes, in_other_rank(barrier)); });
}

void bulk_store(void* destination, u32 source, int bytes, bool add) {
  begin_store(run_pieces("writes", destination, source, bytes), add);
}

void tma_store_commit() {
  require_hopper("cp.async.bulk.commit_group");
  lane().store_groups.commit();
}

void tma_store_wait_read(int pending) {
  require_hopper("cp.async.bulk.wait_group");
  const std::size_t due = lane().store_groups.due(pending);
  while (lane().stores_read < due) read_source(lane().stores[lane().stores_read++]);
}

void tma_store_wait(int pending) {
  tma_store_wait_read(pending);
  write_stores(lane(), lane().store_groups.due(pending));
}

void finish_bulk_copies() {
  for (const auto& [address, barrier] : block().mbarriers) {
    if (barrier.loads.empty()) continue;
    fault(kMissingWait, "is the last to exit, with a load in flight to the mbarrier at offset %u",
          block().shared.offset_of(address));
  }
  for (Warp& each_warp : block().warps) {
    for (Lane& each : each_warp.lanes) {
      if (each.stores_read < each.stores.size()) {
        fault(kMissingWait,
              "is the last to exit, before a TMA store of warp %d has read its source",
              each_warp.index);
      }
      write_stores(each, each.stores.size());
    }
  }
}

}  // namespace fa::emulator
