// Shared memory, checked for bounds, alignment and races.
#pragma once

#include "machine/instructions.h"

namespace fa::ptx {

inline u32 shared_base() { return emulator::current_shared_base; }

template <class T>
T load_shared(u32 address) {
  return *static_cast<const T*>(emulator::shared_to_load(address, sizeof(T), alignof(T)));
}

template <class T>
void store_shared(u32 address, const T& value) {
  *static_cast<T*>(emulator::shared_to_store(address, sizeof(T), alignof(T))) = value;
}

inline void load_matrices(u32 (&matrices)[4], u32 row_address) {
  emulator::load_matrices(matrices, row_address, false);
}

inline void load_matrices_transposed(u32 (&matrices)[4], u32 row_address) {
  emulator::load_matrices(matrices, row_address, true);
}

inline void store_matrices(u32 row_address, const u32 (&matrices)[4]) {
  emulator::store_matrices(matrices, row_address);
}

}  // namespace fa::ptx
