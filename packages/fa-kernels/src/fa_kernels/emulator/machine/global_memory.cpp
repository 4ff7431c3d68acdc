// Global memory is the host's own. A kernel may touch only the tensors of its launch.
#include <span>

#include "machine/internals.h"

namespace fa::emulator {

namespace {

// The gaps between the rows of a view do not belong to it.
bool contains(const Region& region, u64 address, int bytes) {
  if (address < region.begin || address >= region.end) return false;
  u64 offset = address - region.begin;
  for (int axis = 0; axis < region.rank; axis++) {
    if (offset / region.strides[axis] >= region.sizes[axis]) return false;
    offset %= region.strides[axis];
  }
  return offset + bytes <= region.run_bytes;
}

std::string describe_place(std::span<const Region> regions, u64 address) {
  const auto distance = [&](const Region& region) {
    return address < region.begin ? region.begin - address
                                  : address - std::min(address, region.end);
  };
  const auto nearest = std::ranges::min_element(regions, {}, distance);
  if (nearest == regions.end() || !nearest->begin) return format("address %#llx", address);
  return format("byte %lld of tensor argument %td, which spans %llu bytes",
                i64(address - nearest->begin), nearest - regions.begin(),
                nearest->end - nearest->begin);
}

}  // namespace

void check_global(const char* verb, const void* pointer, int bytes, int alignment) {
  const std::span regions(grid().launch.regions, grid().launch.region_count);
  const u64 address = reinterpret_cast<u64>(pointer);
  if (std::ranges::none_of(regions,
                           [&](auto& region) { return contains(region, address, bytes); })) {
    fault(kOutOfBounds, "%s %d bytes that belong to no tensor, at %s", verb, bytes,
          describe_place(regions, address).c_str());
  }
  if (address & (alignment - 1)) {
    fault(kMisaligned, "%s at an address that must be a multiple of %d: %s", verb, alignment,
          describe_place(regions, address).c_str());
  }
}

void check_global_load(const void* address, int bytes, int alignment) {
  check_global("reads", address, bytes, alignment);
}

void check_global_store(const void* address, int bytes, int alignment) {
  check_global("writes", address, bytes, alignment);
  wake(grid().pollers);
}

void wait_for_global_store() { sleep_on(grid().pollers, "a flag in global memory"); }

}  // namespace fa::emulator
