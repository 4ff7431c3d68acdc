// What the twins in ptx/ call. The rest of this folder implements it, and is compiled only once.
// Every kernel includes this file, so it includes no standard header.
#pragma once

#include "ptx/base.cuh"

namespace fa::emulator {

struct KernelEntry {
  void (*run)(const void* params);
  int threads, min_blocks_per_sm, shared_bytes;
};

// Faults unless the emulated architecture has the instructions that Hopper added.
void require_hopper(const char* instruction);

// threads.cpp
extern int current_thread, current_block, grid_blocks, cluster_blocks;
extern u32 current_shared_base;
u64 shuffle(u64 value, int source_lane);
bool any_lane(bool predicate);
void sync_warp();
void set_registers(int per_thread, bool grow);
void count_softmax(bool is_miss);

// barriers.cpp
void sync_block();
void sync_cluster();
void named_barrier(int id, int threads, bool wait);
void mbarrier_init(u32 address, int arrivals);
void mbarrier_init_fence();
void mbarrier_arrive(u32 address, int expected_bytes);
void mbarrier_arrive_in_partner(u32 address);
void send_to_partner(u32 address, int word, u32 barrier);
void mbarrier_wait(u32 address, u32 parity);

// global_memory.cpp: these only check an access, which the caller then makes itself.
void check_global_load(const void* address, int bytes, int alignment);
void check_global_store(const void* address, int bytes, int alignment);
// For loops that poll a flag: lets other threads run until one of them has stored something.
void wait_for_global_store();

// shared_access.cpp
const void* shared_to_load(u32 address, int bytes, int alignment);
void* shared_to_store(u32 address, int bytes, int alignment);
void load_matrices(u32* matrices, u32 row_address, bool transposed);
void store_matrices(const u32* matrices, u32 row_address);
void async_proxy_fence();

// cp_async.cpp
void copy_async(u32 destination, const void* source, bool in_bounds);
void copy_async_hold(u32 barrier);
void copy_async_commit();
void copy_async_wait(int pending);

// tma.cpp
void tma_check_map(const void* map);
void tma_load(u32 destination, const void* map, const int* corner, u32 barrier);
void tma_multicast(u32 destination, const void* map, const int* corner, u32 barrier);
void tma_store(const void* map, const int* corner, u32 source);
void bulk_load(u32 destination, const void* source, int bytes, u32 barrier);
void bulk_multicast(u32 destination, const void* source, int bytes, u32 barrier);
void bulk_store(void* destination, u32 source, int bytes, bool add);
void tma_store_commit();
void tma_store_wait_read(int pending);
void tma_store_wait(int pending);

// floats.cpp
enum class Format { fp16, bf16, fp8 };
template <class Element>
extern const Format kFormatOf;  // a type that is not listed fails to link
template <>
inline constexpr Format kFormatOf<fp16> = Format::fp16;
template <>
inline constexpr Format kFormatOf<bf16> = Format::bf16;
u32 pack(Format format, float low, float high);
Float2 unpack(Format format, u32 pair);
float exp2(float x);
float log2(float x);
float reciprocal(float x);
float tanh(float x);

// fp8.cpp
u32 pack_fp8(const float* four);
u32 fp8_to_fp16(u16 pair);

// mma.cpp
void mma(Format format, float* d, const u32* a, u32 b_top, u32 b_bottom);

// wgmma.cpp
struct Wgmma {
  Format format;
  int width;
  float* d;
  const u32* a_registers;  // null if a is in shared memory
  u64 a, b;
  bool transpose_a, transpose_b, accumulate;
};
void wgmma(const Wgmma& instruction);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace fa::emulator
