// Fibers: call stacks that take turns on one host thread. A switch takes a few nanoseconds, where
// swapcontext() would make a system call.
#pragma once

#include <cstddef>

namespace fa::emulator {

// Pushes the registers that a call must preserve, saves the stack pointer, and resumes another.
extern "C" void fa_switch_stacks(void** save, void* resume);

// A stack pointer that fa_switch_stacks can resume, to call `entry`, which must never return.
void* prepare_stack(char* top, void (*entry)());

// The stacks of one block. Their memory is reused by later blocks.
class Stacks {
 public:
  Stacks();
  ~Stacks();
  Stacks(const Stacks&) = delete;

  char* top(int thread) const;

 private:
  char* memory_;
};

}  // namespace fa::emulator
