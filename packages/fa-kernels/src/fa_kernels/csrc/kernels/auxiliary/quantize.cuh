// Rounds Q, K and V to FP8, with one descale for each sequence and KV head of each.
//
// A descale follows from the largest value of the whole head, which no CTA sees. So the CTAs of a
// head keep their parts in registers, tell each other their largest values, and only then round.
// That reads memory once. If a head has too many CTAs to run together, the kernel runs twice.
//
// Q and K may first be rotated: random signs, then a Hadamard matrix. That leaves Q K^T as it was,
// and spreads an outlier over the columns.
#pragma once

#include "attention/problem.cuh"
#include "ptx/kernel.cuh"
#include "ptx/reduce.cuh"
#include "ptx/shared.cuh"
#include "schedule/ticket_counter.cuh"
#include "tiles/fp8.cuh"

namespace fa::auxiliary {

// fa_kernels/problem/params.py reads both.
struct QuantizedTensor {
  TensorRef given, rounded;
  float* descales;  // (batch, kv_heads), contiguous
  int rows;         // of one KV head: the sequence's length times `group`
  int group, cols;
  int rotated_cols;     // of one Hadamard matrix: a power of two from 16 that divides cols, or 1
  float rotation_norm;  // the square root of that
  int head_ctas, first_ticket;
};

struct QuantizeParams {
  QuantizedTensor q, k, v;
  float* peaks;  // one for each ticket
  int* arrived;  // zeros; a head counts at its first ticket
  u32* ticket_counter;
  int kv_heads;
  int measures, rounds;  // both, or one in each of two launches
};

template <class Config>
class Quantize {
 public:
  using Params = QuantizeParams;
  static constexpr int kThreads = 256;
  static constexpr int kMinCtasPerSm = 2;
  static constexpr int kSharedBytes = 64;

  static FA_DEVICE void run(const Params& params) {
    // CTAs that wait for each other must start in order, which tickets ensure.
    if (ptx::warp_index() == 0) {
      const int ticket = take_ticket(params.ticket_counter, ptx::cta_count());
      if (ptx::lane_index() == 0) ptx::store_shared(ptx::shared_base(), ticket);
    }
    ptx::sync_cta();
    const int ticket = ptx::load_shared<int>(ptx::shared_base());
    const QuantizedTensor& tensor = ticket < params.k.first_ticket   ? params.q
                                    : ticket < params.v.first_ticket ? params.k
                                                                     : params.v;
    Quantize cta(params, tensor, ticket);
    const float own_peak = largest_in_cta(cta.load(), 1);
    if (params.measures) cta.announce(own_peak);
    if (params.rounds) cta.store(tensor.head_ctas == 1 ? own_peak : cta.peak_of_head());
  }

 private:
  using Element = typename Config::Element;
  // A thread takes kPieces pieces of 16 columns, and neighbouring threads neighbouring pieces.
  static constexpr int kPieceCols = 16, kPieces = Config::thread_pieces;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr float kLeastDescale = 1e-30f;

  struct Piece {
    Chunk halves[2];

    FA_DEVICE void unpack(float (&values)[kPieceCols]) const {
      FA_UNROLL for (int i = 0; i < kPieceCols; i += 2) {
        const Float2 pair = ptx::unpack<Element>(halves[i / 8].words[i / 2 % 4]);
        values[i] = pair.x, values[i + 1] = pair.y;
      }
    }

    FA_DEVICE void pack(const float (&values)[kPieceCols]) {
      FA_UNROLL for (int i = 0; i < kPieceCols; i += 2)
        halves[i / 8].words[i / 2 % 4] = ptx::pack<Element>(values[i], values[i + 1]);
    }
  };

  FA_DEVICE Quantize(const Params& params, const QuantizedTensor& tensor, int ticket)
      : params_(params),
        tensor_(tensor),
        ticket_(ticket),
        head_(u32(ticket - tensor.first_ticket) / tensor.head_ctas),
        part_(ticket - tensor.first_ticket - head_ * tensor.head_ctas) {}

  // Calls visit(piece, address, column) for each of the thread's pieces of a head of `rows`. The
  // address is null past the last row.
  template <class T, class Visit>
  FA_DEVICE void for_each_piece(const TensorRef& rows, Visit visit) {
    const u32 across = tensor_.cols / kPieceCols, kv_heads = params_.kv_heads;
    T* first = rows.at<T>(head_ / kv_heads, 0, head_ % kv_heads * tensor_.group);
    // The shuffle has the addresses worked out anew. There are no registers to keep them in.
    const u32 part = ptx::uniform(part_);
    FA_UNROLL for (int i = 0; i < kPieces; i++) {
      const u32 index = (part * kPieces + i) * kThreads + ptx::thread_index();
      const u32 row = index / across, col = index % across * kPieceCols, group = tensor_.group;
      T* address = first + row / group * rows.row_stride + row % group * rows.head_stride + col;
      visit(pieces_[i], row < tensor_.rows ? address : nullptr, col);
    }
  }

  // Returns the largest size among the thread's values.
  FA_DEVICE float load() {
    for_each_piece<const Element>(tensor_.given, [](Piece& piece, const Element* address, int) {
      const Chunk* halves = reinterpret_cast<const Chunk*>(address);
      piece = address ? Piece{ptx::load_global(halves), ptx::load_global(halves + 1)} : Piece{};
    });
    float peak = 0;
    for_each_piece<const Element>(tensor_.given,
                                  [&](Piece& piece, const Element* address, int col) {
                                    if (!ptx::any_lane(address)) return;
                                    float values[kPieceCols];
                                    piece.unpack(values);
                                    if (tensor_.rotated_cols > 1) {
                                      rotate(values, col);
                                      piece.pack(values);
                                    }
                                    FA_UNROLL for (float value : values)
                                      peak = ptx::max(peak, ptx::abs(value));
                                  });
    return peak;
  }

  // It divides by the number of columns, and not by its root, so that no result outgrows 16 bits.
  // The descale makes up for that.
  FA_DEVICE void rotate(float (&values)[kPieceCols], int col) const {
    const u32 signs = u32(col / kPieceCols + 1) * 0x9E3779B9;
    const float size = ptx::reciprocal(tensor_.rotated_cols);
    FA_UNROLL for (int i = 0; i < kPieceCols; i++)
      values[i] *= signs >> (kPieceCols + i) & 1 ? -size : size;
    FA_UNROLL for (int distance = 1; distance < kPieceCols; distance *= 2) {
      FA_UNROLL for (int i = 0; i < kPieceCols; i++) {
        if (i & distance) continue;
        const float left = values[i], right = values[i + distance];
        values[i] = left + right, values[i + distance] = left - right;
      }
    }
    FA_NO_UNROLL for (int lanes = 1; lanes * kPieceCols < tensor_.rotated_cols; lanes *= 2) {
      const float sign = ptx::lane_index() & lanes ? -1 : 1;
      FA_UNROLL for (float& value : values)
        value = ptx::fma(sign, value, ptx::shuffle_xor(value, lanes));
    }
  }

  // Each `use` has words of its own in shared memory.
  static FA_DEVICE float largest_in_cta(float value, int use) {
    const u32 words = ptx::shared_base() + use * kWarps * sizeof(float);
    FA_UNROLL for (int lanes = 1; lanes < kWarpSize; lanes *= 2)
      value = ptx::max(value, ptx::shuffle_xor(value, lanes));
    const u32 own = words + ptx::warp_index() * sizeof(float);
    if (ptx::lane_index() == 0) ptx::store_shared(own, value);
    ptx::sync_cta();
    FA_UNROLL for (int warp = 0; warp < kWarps; warp++)
      value = ptx::max(value, ptx::load_shared<float>(words + warp * sizeof(float)));
    return value;
  }

  FA_DEVICE void announce(float peak) const {
    if (ptx::thread_index() != 0 || tensor_.head_ctas == 1) return;
    ptx::store_global(params_.peaks + ticket_, peak);
    ptx::count_up(params_.arrived + ticket_ - part_);
  }

  FA_DEVICE float peak_of_head() const {
    const int first = ticket_ - part_;
    if (ptx::thread_index() == 0) ptx::await_count(params_.arrived + first, tensor_.head_ctas);
    ptx::sync_cta();
    float peak = 0;
    for (int part = ptx::thread_index(); part < tensor_.head_ctas; part += kThreads) {
      peak = ptx::max(peak, ptx::load_global(params_.peaks + first + part));
    }
    return largest_in_cta(peak, 0);
  }

  FA_DEVICE void store(float peak) {
    const float descale = peak > 0 ? ptx::max(peak / fp8::kLargest, kLeastDescale) : 1;
    if (part_ == 0 && ptx::thread_index() == 0) {
      ptx::store_global(tensor_.descales + head_, descale * tensor_.rotation_norm);
    }
    const float factor = 1 / descale;
    for_each_piece<fp8>(tensor_.rounded, [&](const Piece& piece, fp8* address, int) {
      if (!address) return;
      float values[kPieceCols];
      piece.unpack(values);
      Chunk narrow;
      FA_UNROLL for (int word = 0; word < 4; word++) {
        const auto at = [&](int i) { return values[4 * word + i] * factor; };
        narrow.words[word] = to_fp8<Config::has_fp8>(at(0), at(1), at(2), at(3));
      }
      ptx::store_global(reinterpret_cast<Chunk*>(address), narrow);
    });
  }

  const Params& params_;
  const QuantizedTensor& tensor_;
  const int ticket_;
  const u32 head_, part_;  // heads count through the batch
  Piece pieces_[kPieces];
};

}  // namespace fa::auxiliary
