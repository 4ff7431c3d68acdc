// Runs a grid. Up to sm_count blocks are resident. Within a block, warps have a random order of
// priority, so that one of them runs as far ahead as its barriers let it.
#include <bit>

#include "machine/internals.h"

namespace fa::emulator {

int current_thread, current_block, grid_blocks, cluster_blocks;
u32 current_shared_base;

namespace {

constexpr int kSmRegisters = 65536;
constexpr int kMeanTurnsPerOrder = 32;

void* scheduler_stack;

void resume_warp(void** save) {
  const u32 runnable = warp().runnable;
  const int next = warp().descending ? std::bit_width(runnable) - 1 : std::countr_zero(runnable);
  running_lane = &warp().lanes[next];
  current_thread = warp().index * kLanes + next;
  fa_switch_stacks(save, lane().stack_pointer);
}

void suspend() {
  warp().runnable &= ~(1u << lane().index);
  lane().frame = __builtin_frame_address(0);
  if (warp().runnable) return resume_warp(&lane().stack_pointer);
  fa_switch_stacks(&lane().stack_pointer, scheduler_stack);
}

void run_lane() {
  grid().launch.kernel->run(grid().launch.params);
  warp().alive &= ~(1u << lane().index);
  if (!warp().alive) {
    count_lane_accesses();
    if (!warp().products.empty()) fault(kMissingWait, "exits with a wgmma in flight");
    block().live_warps--;
    open_barriers_after_exit();
    if (block().live_warps == 0) finish_bulk_copies();
  }
  suspend();
}

// Not std::shuffle, whose results differ between standard libraries.
template <class T>
void shuffle_order(std::vector<T>& items) {
  for (std::size_t n = items.size(); n > 1; n--)
    std::swap(items[n - 1], items[grid().random() % n]);
}

Warp* choose_warp() {
  if (grid().random() % kMeanTurnsPerOrder == 0) {
    shuffle_order(grid().resident);
    shuffle_order(grid().resident.front()->priority);
  }
  for (const auto& resident : grid().resident) {
    for (Warp* candidate : resident->priority) {
      if (candidate->runnable) return candidate;
    }
  }
  return nullptr;
}

// A cluster holds its SMs until both blocks have exited.
bool holds_its_sm(const std::unique_ptr<Block>& block) {
  return block->live_warps || (block->partner && block->partner->live_warps);
}

void start_cluster(int first_block) {
  auto& resident = grid().resident;
  for (int rank = 0; rank < cluster_blocks; rank++) {
    resident.push_back(std::make_unique<Block>(first_block + rank, *grid().launch.kernel));
  }
  if (cluster_blocks == 2) {
    Block &first = *resident.end()[-2], &second = *resident.back();
    first.partner = &second;
    second.partner = &first;
  }
  shuffle_order(resident);
}

void run_grid() {
  auto& resident = grid().resident;
  const Launch& launch = grid().launch;
  for (int started = 0; fault_report.empty();) {
    // Not erase_if, which could free a block before it asks about that block's partner.
    const auto finished = std::stable_partition(resident.begin(), resident.end(), holds_its_sm);
    resident.erase(finished, resident.end());
    while (started < launch.blocks && std::ssize(resident) + cluster_blocks <= launch.sm_count) {
      start_cluster(started);
      started += cluster_blocks;
    }
    if (resident.empty()) return;
    running_warp = choose_warp();
    if (!running_warp) return report_deadlock();
    running_block = warp().block;
    current_block = block().index;
    current_shared_base = block().shared.base();
    grid().should_reschedule = false;
    resume_warp(&scheduler_stack);
  }
}

}  // namespace

Block::Block(int index, const KernelEntry& kernel)
    : index(index),
      warps((kernel.threads + kLanes - 1) / kLanes),
      live_warps(warps.size()),
      shared(kernel.shared_bytes, index % cluster_blocks),
      warpgroups((warps.size() + kGroupWarps - 1) / kGroupWarps) {
  for (Warp& warp : warps) {
    warp.block = this;
    warp.index = priority.size();
    warp.descending = grid().random() % 2;
    warp.clock.seen[warp.index] = ~0u;  // a warp never races with itself
    warp.registers = kSmRegisters / (kernel.threads * kernel.min_blocks_per_sm) / 8 * 8;
    priority.push_back(&warp);
  }
  shuffle_order(priority);
  for (int thread = 0; thread < kernel.threads; thread++) {
    Warp& warp = warps[thread / kLanes];
    Lane& lane = warp.lanes[thread % kLanes];
    lane.warp = &warp;
    lane.index = thread % kLanes;
    lane.stack_pointer = prepare_stack(stacks.top(thread), run_lane);
    warp.runnable = warp.alive |= 1u << lane.index;
  }
}

void sleep_on(Sleepers& sleepers, const char* waits_for, int id) {
  sleepers.push_back(&lane());
  lane().waits_for = waits_for;
  lane().waits_for_id = id;
  suspend();
}

void wake(Sleepers& sleepers) {
  for (Lane* sleeper : sleepers) sleeper->warp->runnable |= 1u << sleeper->index;
  grid().should_reschedule |= !sleepers.empty();
  sleepers.clear();
}

void abandon_launch() {
  fa_switch_stacks(&lane().stack_pointer, scheduler_stack);
  __builtin_unreachable();
}

bool gather(const char* instruction, void* operands) {
  Warp& self = warp();
  if (self.gathered && self.instruction != instruction) {
    fault(kDivergence, "executes %s while other lanes of its warp are in %s", instruction,
          self.instruction);
  }
  self.instruction = instruction;
  self.gathered |= 1u << lane().index;
  lane().operands = operands;
  if (self.gathered != kAllLanes) {
    suspend();
    return false;
  }
  self.gathered ^= 1u << lane().index;  // it may yet sleep, on behalf of the others
  count_lane_accesses();
  return true;
}

void scatter() {
  warp().gathered = 0;
  warp().runnable = kAllLanes;
  if (grid().should_reschedule) fa_switch_stacks(&lane().stack_pointer, scheduler_stack);
}

const char* fa_emulate(Launch* launch) {
  Grid state{*launch, std::mt19937_64(launch->seed)};
  running_grid = &state;
  grid_blocks = launch->blocks;
  cluster_blocks = launch->cluster_size;
  fault_report.clear();
  try {
    run_grid();
  } catch (const std::bad_alloc&) {
    return "out of memory\nThe host has no room for the resident blocks. Lower sm_count.";
  }
  return fault_report.empty() ? nullptr : fault_report.c_str();
}

}  // namespace fa::emulator
