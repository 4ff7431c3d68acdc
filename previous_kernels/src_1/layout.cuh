// Where an element lies in a shared tile.
#pragma once

#include "previous_kernels/skeleton.cuh"

namespace fa::ladder::src_1 {

template <class Final>
struct Layout {
  // In bytes from the tile's start: row after row.
  template <int kRows>
  static FA_DEVICE u32 offset(Tile<kRows>, Position at) {
    return (at.row * kHeadSize + at.col) * kElementBytes;
  }

  // A thread visits many places in a tile. Each is its `own` first one, moved by a `shift` that is
  // the same for all threads and known at compile time.
  static FA_DEVICE u32 address(auto tile, Position own, Position shift) {
    return tile.start + Final::offset(tile, {own.row + shift.row, own.col + shift.col});
  }
};

}  // namespace fa::ladder::src_1
