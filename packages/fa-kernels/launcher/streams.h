// Memory that each stream keeps for its launches, which run in order and so can share it.
#pragma once

#include <unordered_map>

#include "device.h"

namespace fa {

// Python's lock guards this object, and the device must be current. Nothing is ever freed.
class Streams {
 public:
  static constexpr size_t kScratchBytes = 2 << 20;

  // Keeps other threads' calls on the stream out of the scratch until all of ours are queued.
  struct Loan {
    CUdeviceptr address = 0;
    bool* in_use = nullptr;
    ~Loan() {
      if (in_use) *in_use = false;
    }
  };

  explicit Streams(const Device& device) : driver_(device.driver) {
    CurrentDevice current(device);
    allocate_counters();
  }

  // CTAs take their tickets from it. A kernel finds it at zero and leaves it at zero, which saves a
  // memset before each launch. A captured launch keeps a counter, of four bytes, to itself.
  CUdeviceptr counter_for(CUstream stream) {
    Memory* memory = memory_of(stream);
    if (!memory) return take_counter();
    if (!memory->counter) memory->counter = take_counter();
    return memory->counter;
  }

  // Workspace for small calls, which torch's allocator would take as long to give as a launch
  // takes. Leaves the loan empty if the caller must allocate.
  void lend_scratch(CUstream stream, Loan& loan) {
    Memory* memory = memory_of(stream);
    if (memory && !memory->scratch && scratches_ < kMaxScratches) {
      scratches_++;
      RelaxedCapture relaxed(driver_);
      if (driver_.cuMemAlloc(&memory->scratch, kScratchBytes) != CUDA_SUCCESS) memory->scratch = 0;
    }
    if (!memory || !memory->scratch || memory->scratch_in_use) return;
    memory->scratch_in_use = true;
    loan.address = memory->scratch, loan.in_use = &memory->scratch_in_use;
  }

 private:
  static constexpr size_t kPoolCounters = 1 << 14, kMaxScratches = 8;

  struct Memory {
    CUdeviceptr counter = 0, scratch = 0;
    bool scratch_in_use = false;
  };

  // Null during a capture, since a graph may be replayed on any stream.
  Memory* memory_of(CUstream stream) {
    CUstreamCaptureStatus capture;
    driver_.check(driver_.cuStreamIsCapturing(stream, &capture), "Querying the stream");
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) return nullptr;
    unsigned long long id;  // unlike the handle, it does not pass to a later stream
    driver_.check(driver_.cuStreamGetId(stream, &id), "Querying the stream");
    return &by_id_[id];
  }

  CUdeviceptr take_counter() {
    if (unused_counters_ == 0) allocate_counters();
    return pool_ + --unused_counters_ * sizeof(unsigned);
  }

  // On a stream of its own, so that it joins no capture and waits for no one's kernels.
  void allocate_counters() {
    const auto check = [&](CUresult result) { driver_.check(result, "Allocating work counters"); };
    RelaxedCapture relaxed(driver_);
    CUstream stream;
    check(driver_.cuMemAlloc(&pool_, kPoolCounters * sizeof(unsigned)));
    check(driver_.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    check(driver_.cuMemsetD32Async(pool_, 0, kPoolCounters, stream));
    check(driver_.cuStreamSynchronize(stream));
    check(driver_.cuStreamDestroy(stream));
    unused_counters_ = kPoolCounters;
  }

  const Driver driver_;
  std::unordered_map<unsigned long long, Memory> by_id_;
  CUdeviceptr pool_ = 0;
  size_t unused_counters_ = 0, scratches_ = 0;
};

}  // namespace fa
