#include "machine/fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <vector>

namespace fa::emulator {

// A new stack looks like one that was switched away from: kSavedWords words, with the return
// address at kReturnWord. Its frame pointer is null, which ends a walk up the call stack.
#if defined(__x86_64__)
constexpr int kSavedWords = 8, kReturnWord = 6;
asm(R"(
  .pushsection .text
  .globl fa_switch_stacks
  .hidden fa_switch_stacks
fa_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#elif defined(__aarch64__)
constexpr int kSavedWords = 20, kReturnWord = 1;
asm(R"(
  .pushsection .text
  .balign 4
  .globl fa_switch_stacks
  .hidden fa_switch_stacks
fa_switch_stacks:
  stp x29, x30, [sp, #-160]!
  stp x19, x20, [sp, #16]; stp x21, x22, [sp, #32]; stp x23, x24, [sp, #48]
  stp x25, x26, [sp, #64]; stp x27, x28, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #16]; ldp x21, x22, [sp, #32]; ldp x23, x24, [sp, #48]
  ldp x25, x26, [sp, #64]; ldp x27, x28, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  ldp x29, x30, [sp], #160
  ret
  .popsection
)");
#else
#error "The emulator runs on x86-64 and aarch64 hosts only"
#endif

void* prepare_stack(char* top, void (*entry)()) {
  void** saved = reinterpret_cast<void**>(top) - kSavedWords;
  std::fill_n(saved, kSavedWords, nullptr);
  saved[kReturnWord] = reinterpret_cast<void*>(entry);
  return saved;
}

namespace {

// Not a power of two, so that the stacks of a warp fall into different cache sets.
constexpr std::size_t kStackBytes = 128 * 1024 + 13 * 64;
constexpr std::size_t kMaxBlockThreads = 1024;

std::vector<char*> spare_stacks;

}  // namespace

Stacks::Stacks() {
  if (spare_stacks.empty()) {
    void* memory = mmap(nullptr, kMaxBlockThreads * kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    spare_stacks.push_back(static_cast<char*>(memory));
  }
  memory_ = spare_stacks.back();
  spare_stacks.pop_back();
}

Stacks::~Stacks() { spare_stacks.push_back(memory_); }

char* Stacks::top(int thread) const { return memory_ + (thread + 1) * kStackBytes; }

}  // namespace fa::emulator
