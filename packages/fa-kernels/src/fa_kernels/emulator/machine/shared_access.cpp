// The loads and stores that threads themselves make in shared memory.
#include "machine/internals.h"

namespace fa::emulator {

namespace {

constexpr int kMatrices = 4;  // in one instruction
constexpr int kMatrixRows = 8;

struct MatrixOperands {
  u32* registers;
  u32 row_address;
};

// An 8x8 matrix. Lane l holds its pair l.
struct Matrix {
  u16 at[kMatrixRows][kMatrixRows];

  u16* pair(int lane_index) { return &at[lane_index / 4][lane_index % 4 * 2]; }

  void transpose() {
    for (int row = 0; row < kMatrixRows; row++) {
      for (int col = 0; col < row; col++) std::swap(at[row][col], at[col][row]);
    }
  }
};

u32 row_address_of(int matrix, int row) {
  return operands_of<MatrixOperands>(matrix * kMatrixRows + row).row_address;
}

void count_matrix_wavefronts() {
  BankAccess accesses[kLanes] = {};
  for (int i = 0; i < kLanes; i++) accesses[i] = {row_address_of(0, i), kChunkBytes};
  count_wavefronts(accesses);
}

// A struct moves in pieces as wide as its alignment.
void note_pieces(u32 address, int bytes, int alignment) {
  const int width = std::min(alignment, kChunkBytes);
  for (int offset = 0; offset < bytes; offset += width) note_lane_access(address + offset, width);
}

}  // namespace

const void* shared_to_load(u32 address, int bytes, int alignment) {
  note_pieces(address, bytes, alignment);
  return block().shared.load(address, bytes, alignment);
}

void* shared_to_store(u32 address, int bytes, int alignment) {
  note_pieces(address, bytes, alignment);
  return block().shared.store(address, bytes, alignment);
}

void load_matrices(u32* matrices, u32 row_address, bool transposed) {
  MatrixOperands mine{matrices, row_address};
  as_warp("ldmatrix", &mine, [&] {
    for (int m = 0; m < kMatrices; m++) {
      Matrix matrix;
      for (int row = 0; row < kMatrixRows; row++) {
        const char* source = block().shared.load(row_address_of(m, row), kChunkBytes, kChunkBytes);
        std::memcpy(matrix.at[row], source, kChunkBytes);
      }
      if (transposed) matrix.transpose();
      for (int i = 0; i < kLanes; i++) {
        std::memcpy(&operands_of<MatrixOperands>(i).registers[m], matrix.pair(i), sizeof(u32));
      }
    }
    count_matrix_wavefronts();
  });
}

void store_matrices(const u32* matrices, u32 row_address) {
  require_hopper("stmatrix");
  MatrixOperands mine{const_cast<u32*>(matrices), row_address};
  as_warp("stmatrix", &mine, [&] {
    for (int m = 0; m < kMatrices; m++) {
      Matrix matrix;
      for (int i = 0; i < kLanes; i++) {
        std::memcpy(matrix.pair(i), &operands_of<MatrixOperands>(i).registers[m], sizeof(u32));
      }
      for (int row = 0; row < kMatrixRows; row++) {
        char* destination = block().shared.store(row_address_of(m, row), kChunkBytes, kChunkBytes);
        std::memcpy(destination, matrix.at[row], kChunkBytes);
      }
    }
    count_matrix_wavefronts();
  });
}

void async_proxy_fence() {
  require_hopper("fence.proxy.async");
  warp().proxy_fence_time = block().now++;
  mbarrier_init_fence();
}

}  // namespace fa::emulator
