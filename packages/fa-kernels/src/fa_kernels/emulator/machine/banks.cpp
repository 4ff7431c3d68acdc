// Counts wavefronts. Shared memory has 32 banks of four bytes, and each serves one word at a time.
#include <bit>
#include <span>

#include "machine/internals.h"

namespace fa::emulator {

namespace {

constexpr u32 kBanks = 32, kBankBytes = 4;

// Lanes that access the same word share it. Accesses of `width` bytes cover their banks alike.
int wavefronts_of(std::span<const BankAccess> accesses, u32 width) {
  const u32 slots = kBanks * kBankBytes / width;
  u32 served[kBanks][kLanes];
  unsigned char depth[kBanks] = {}, deepest = 0;
  for (const BankAccess& access : accesses) {
    if (!access.bytes) continue;
    const u32 word = access.address >> std::countr_zero(width), slot = word & (slots - 1);
    u32* end = served[slot] + depth[slot];
    if (std::find(served[slot], end, word) != end) continue;
    *end = word;
    deepest = std::max(deepest, ++depth[slot]);
  }
  return deepest;
}

}  // namespace

// The hardware serves 128 bytes' worth of lanes together: all 32, or 16, or 8.
void count_wavefronts(const BankAccess (&accesses)[kLanes]) {
  u32 width = kBankBytes;
  for (const BankAccess& access : accesses) width = std::max(width, access.bytes);
  const int together = kBanks * kBankBytes / width;
  Counters& counters = grid().launch.counters;
  for (int first = 0; first < kLanes; first += together) {
    const int wavefronts = wavefronts_of(std::span(accesses + first, together), width);
    counters.shared_wavefronts += wavefronts;
    counters.bank_conflicts += std::max(wavefronts - 1, 0);
  }
}

void note_lane_access(u32 address, int bytes) {
  lane().bank_accesses.push_back({address, u32(bytes)});
  warp().has_bank_accesses = true;
}

void count_lane_accesses() {
  if (!warp().has_bank_accesses) return;
  std::size_t longest = 0;
  for (const Lane& each : warp().lanes) longest = std::max(longest, each.bank_accesses.size());
  for (std::size_t n = 0; n < longest; n++) {
    BankAccess accesses[kLanes] = {};
    for (const Lane& each : warp().lanes) {
      if (n < each.bank_accesses.size()) accesses[each.index] = each.bank_accesses[n];
    }
    count_wavefronts(accesses);
  }
  for (Lane& each : warp().lanes) each.bank_accesses.clear();
  warp().has_bank_accesses = false;
}

}  // namespace fa::emulator
