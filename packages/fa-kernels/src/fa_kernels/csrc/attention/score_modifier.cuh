// What happens to q.k before the softmax: scale, softcap, ALiBi and a program. Both passes use it.
#pragma once

#include "attention/block_walk.cuh"
#include "attention/descale.cuh"
#include "attention/dropout.cuh"
#include "attention/program_mask.cuh"
#include "attention/program_terms.cuh"

namespace fa {

// The number of a query or key. `offset` is known at compile time, and so costs no instruction.
struct Index {
  int base, offset = 0;
};

// For one head of one sequence. Usually there is nothing to do: a positive scale keeps the order of
// the scores, so the softmax folds it into its exponent for free.
template <class Traits>
class ScoreModifier {
  using Program = ProgramOf<Traits>;

 public:
  static constexpr bool kMakesLogits =
      Traits::softcap || Traits::alibi || Traits::signed_scale || Program::kScores;
  // One that is not always 1.
  static constexpr bool kHasDerivative = Traits::softcap || Program::kHasDerivative;

  // What is left for the softmax: a modified score times this is a logit in log2 units.
  static FA_DEVICE float scale_log2(const Problem& problem) { return scale_log2(problem.scale); }
  static FA_DEVICE float scale_log2(float scale) {
    return (kMakesLogits ? Program::kLogitFactor : scale) * kLog2E;
  }

  ScoreModifier() = default;

  FA_DEVICE ScoreModifier(const Problem& problem, const Sequence& sequence, int head)
      : batch_(sequence.batch), head_(head), diagonal_(sequence.diagonal) {
    if constexpr (Traits::descaled && kMakesLogits) {
      descaled_scale_ = Descales{problem, sequence.batch, head / problem.group}.softmax_scale();
    }
    if constexpr (Traits::alibi) {
      const float* slopes = problem.alibi_slopes + i64(sequence.batch) * problem.alibi_batch_stride;
      alibi_slope_ = ptx::load_global(slopes + head);
    }
  }

  // Only with kMakesLogits.
  FA_DEVICE Logit operator()(const Problem& problem, float score, Index query, Index key,
                             const typename Program::Terms& terms) const {
    const Logit first = before_program(problem, score, query, key);
    if constexpr (Program::kScores) {
      const Logit second = Program::score(problem, terms, first.value);
      return {second.value, first.derivative * second.derivative};
    }
    return first;
  }

  FA_DEVICE Logit before_program(const Problem& problem, float score, Index query,
                                 Index key) const {
    if constexpr (!Traits::softcap && !Traits::alibi) {
      return {score * (scale(problem) * Program::kScoreFactor), 1};
    }
    Logit logit{score * scale(problem), 1};
    if constexpr (Traits::softcap) {
      const float tanh = ptx::tanh(score * (scale(problem) * ptx::reciprocal(problem.softcap)));
      logit = {problem.softcap * tanh, ptx::fma(-tanh, tanh, 1)};
    }
    if constexpr (Traits::alibi) {
      const float ahead = float(query.base + diagonal_ - key.base) + (query.offset - key.offset);
      logit.value = ptx::fma(-alibi_slope_, ptx::abs(ahead), logit.value);
    }
    return {logit.value * Program::kScoreFactor, logit.derivative};
  }

  FA_DEVICE Position position(Index query, Index key) const {
    return {batch_, head_, query.base + query.offset, key.base + key.offset};
  }

 private:
  FA_DEVICE float scale(const Problem& problem) const {
    return Traits::descaled ? descaled_scale_ : problem.scale;
  }

  int batch_, head_, diagonal_;
  float alibi_slope_, descaled_scale_;
};

// What a fragment needs besides its scores. Kernels prepare it while Q K^T is still under way.
template <class Traits, int kCols, bool kTransposed>
struct FragmentInputs {
  using Program = ProgramOf<Traits>;

  Corner<kTransposed> corner;
  MatrixFragment<Program::kScoreEntryBytes, kCols, kTransposed> matrix;
  DroppedWeights<kCols, kTransposed> dropped;
  ShownScores<kCols> shown;  // if the block's mask is packed
  FragmentTerms<Program, kCols, kTransposed> terms;

  FA_DEVICE void prepare(const Problem& problem, Position first) {
    request(problem, first);
    move_to(problem, first);
    if constexpr (Traits::dropout) dropped.read_seed(problem, first);
    draw(problem, first);
  }

  // A loop may spread those steps out. A request may go as soon as the last fragment's is used up.
  FA_DEVICE void request(const Problem& problem, Position first) {
    if constexpr (Program::kScoreEntryBytes > 0) {
      matrix.request(Program::score_matrix(problem, first), {first});
    }
  }

  FA_DEVICE void move_to(const Problem& problem, Position first) {
    corner = {first};
    terms.move_to(problem, corner);
  }

  FA_DEVICE void draw(const Problem& problem, Position first) {
    if constexpr (Traits::dropout) dropped.draw(problem, {first});
  }

  // The program's mask. A list's full blocks skip this.
  FA_DEVICE void hide(const Problem& problem, Accumulator<kCols>& scores) const {
    if constexpr (Program::kMasks) {
      evaluate_mask<Program, kCols>(problem, corner, [&](bool shown, int r, int c) {
        if (!shown) scores.at(r, c) = -ptx::infinity();
      });
    }
  }

  // Clears what dropout removes, in weights or in their gradients.
  template <class Fragment>
  FA_DEVICE void drop(Fragment& weights) const {
    if constexpr (Traits::dropout) dropped.clear(weights);
  }
};

// Modifies a fragment whose rows are queries. Without a program or dropout, each may be of another
// head.
template <class Traits>
struct RowModifiers {
  static_assert(!Traits::pack_gqa || !(Traits::program || Traits::dropout));

  PerRow<ScoreModifier<Traits>> modifiers;
  PerRow<int> queries;
  PackedMask packed;

  template <int kKeys>
  FA_DEVICE auto prepare(const Problem& problem, Visit visit) const {
    FragmentInputs<Traits, kKeys, false> inputs;
    request_mask(inputs, visit.slot);
    inputs.prepare(problem, corner_at(visit.block * kKeys));
    return inputs;
  }

  template <int kKeys>
  FA_DEVICE void request_mask(FragmentInputs<Traits, kKeys, false>& inputs, u32 slot) const {
    if constexpr (kMayBePacked<kKeys>) {
      if (slot < kMaskSlots) inputs.shown = ptx::load_global(packed.at<kKeys>(slot));
    }
  }

  FA_DEVICE Position corner_at(int key) const {
    return modifiers[0].position({queries[0] & -kFragmentRows}, {key});
  }

  template <int kKeys>
  FA_DEVICE void apply(const Problem& problem, Accumulator<kKeys>& scores, Visit visit,
                       const FragmentInputs<Traits, kKeys, false>& inputs) const {
    if constexpr (ScoreModifier<Traits>::kMakesLogits) {
      const int lane_key = visit.block * kKeys + lane_column();
      const auto modify = [&](int r, int c, int held, const auto& terms) {
        const Index key{lane_key, scores.column_offset(c)};
        const auto& modifier = modifiers[Traits::program ? 0 : r];
        scores.at(r, held) = modifier(problem, scores.at(r, held), {queries[r]}, key, terms).value;
      };
      inputs.terms.for_each(problem, inputs.corner, inputs.matrix.arrange(), modify, scores);
    }
    if (!Traits::block_list || !visit.masked) return;
    if (kMayBePacked<kKeys> && visit.slot < kMaskSlots) {
      scores.for_each([&](float& score, int r, int c) {
        if (!inputs.shown.at(r, c)) score = -ptx::infinity();
      });
    } else {
      inputs.hide(problem, scores);
    }
  }

 private:
  template <int kKeys>
  static constexpr bool kMayBePacked =
      ProgramOf<Traits>::kMayPackMask && kKeys <= PackedMask::kMaxKeys;
};

}  // namespace fa
