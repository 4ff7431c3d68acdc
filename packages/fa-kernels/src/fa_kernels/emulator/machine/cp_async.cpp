// cp.async. A copy lands as late as it may: at the wait that covers its group.
#include "machine/internals.h"

namespace fa::emulator {

void copy_async(u32 destination, const void* source, bool in_bounds) {
  if (in_bounds) check_global_load(source, kChunkBytes, kChunkBytes);
  block().shared.begin_async_write(destination);
  note_lane_access(destination, kChunkBytes);
  char* global = static_cast<char*>(const_cast<void*>(source));
  lane().copies.push_back({global, destination, in_bounds ? u32(kChunkBytes) : 0});
  lane().copy_groups.issue();
}

void copy_async_commit() { lane().copy_groups.commit(); }

void copy_async_wait(int pending) {
  std::vector<Piece>& copies = lane().copies;
  const Groups& groups = lane().copy_groups;
  const auto due = copies.end() - std::min(copies.size(), groups.issued() - groups.due(pending));
  std::for_each(copies.begin(), due, [](const Piece& piece) { land(piece, warp().index); });
  copies.erase(copies.begin(), due);
}

}  // namespace fa::emulator
