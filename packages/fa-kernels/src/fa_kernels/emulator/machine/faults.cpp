#include "machine/faults.h"

#include <dlfcn.h>

#include <bit>
#include <cstdarg>
#include <cstdio>

#include "machine/scheduler.h"

namespace fa::emulator {

namespace {

std::string format_list(const char* text, va_list arguments) {
  char buffer[512];
  std::vsnprintf(buffer, sizeof buffer, text, arguments);
  return buffer;
}

// A line with the offsets of the calls within the kernel's library. Python makes them source lines.
std::string call_stack(void* innermost) {
  struct Frame {
    const Frame* caller;
    const char* return_address;
  };
  Dl_info kernel, found;
  dladdr(grid().launch.kernel, &kernel);
  std::string line = "\n@";
  for (auto* frame = static_cast<const Frame*>(innermost); frame; frame = frame->caller) {
    if (dladdr(frame->return_address, &found) && found.dli_fbase == kernel.dli_fbase) {
      line += format(" %tx", frame->return_address - 1 - static_cast<char*>(kernel.dli_fbase));
    }
  }
  return line;
}

// A lane that sleeps explains more than those that are gathered and wait for it.
std::string describe_wait(const Warp& stuck) {
  const u32 asleep = stuck.alive & ~stuck.gathered;
  const Lane& witness = stuck.lanes[std::countr_zero(asleep ? asleep : stuck.gathered)];
  const std::string cause = asleep ? format(witness.waits_for, witness.waits_for_id)
                                   : format("lanes that have exited, in %s", stuck.instruction);
  return cause + call_stack(witness.frame);
}

std::string describe_barriers(const Block& stuck) {
  std::string text;
  for (int id = 0; id < kNamedBarriers; id++) {
    const NamedBarrier& barrier = stuck.barriers[id];
    if (barrier.sleepers.empty()) continue;
    text += format("\nBarrier %d has %d of %d threads", id, barrier.arrived, barrier.expected);
  }
  for (const auto& [address, barrier] : stuck.mbarriers) {
    if (barrier.sleepers.empty()) continue;
    text += format(
        "\nThe mbarrier at shared offset %u lacks %d of %d arrivals and %d bytes in "
        "phase %u",
        stuck.shared.offset_of(address), barrier.missing_arrivals, barrier.arrivals,
        barrier.missing_bytes, barrier.phase);
  }
  return text;
}

std::string describe_block(const Block& stuck) {
  if (!stuck.live_warps) return format("Block %d has exited.", stuck.index);
  std::map<std::string, std::string> warps_by_wait;
  for (const Warp& waiting : stuck.warps) {
    if (waiting.alive) warps_by_wait[describe_wait(waiting)] += format(" %d", waiting.index);
  }
  std::string text = format("In block %d:", stuck.index);
  for (const auto& [wait, warps] : warps_by_wait)
    text += "\nWarp" + warps + ": waiting for " + wait;
  return text + describe_barriers(stuck);
}

}  // namespace

std::string format(const char* text, ...) {
  va_list arguments;
  va_start(arguments, text);
  const std::string result = format_list(text, arguments);
  va_end(arguments);
  return result;
}

void fault(const char* kind, const char* text, ...) {
  va_list arguments;
  va_start(arguments, text);
  fault_report = format("%s\nThread %d (warp %d) of block %d ", kind, current_thread, warp().index,
                        current_block) +
                 format_list(text, arguments) + call_stack(__builtin_frame_address(0));
  va_end(arguments);
  abandon_launch();
}

void report_deadlock() {
  const Block& stuck = **std::ranges::min_element(grid().resident, {}, &Block::index);
  fault_report = format("%s\nNo thread can go on. ", kDeadlock) + describe_block(stuck);
  if (stuck.partner) fault_report += "\n" + describe_block(*stuck.partner);
}

// The compiler calls this before a division that would otherwise kill the whole process.
extern "C" void __ubsan_handle_divrem_overflow(void*, void*, void*) {
  fault(kIllegal, "divides an integer by zero");
}

void require_hopper(const char* instruction) {
  if (!grid().launch.is_hopper) fault(kIllegal, "executes %s, which needs sm_90a", instruction);
}

}  // namespace fa::emulator
