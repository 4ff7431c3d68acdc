// From S to P, and from dP to dS. All four are transposed here: rows are keys and columns are
// queries. P and dS can then feed dV and dK without leaving their lanes.
//
// With dropout, the preprocess kernel has scaled P up and delta down, so here it only clears.
#pragma once

#include "attention/score_modifier.cuh"
#include "kernels/backward/gradient_sum.cuh"
#include "kernels/backward/step_info.cuh"

namespace fa::backward {

// Where a fragment of scores lies.
struct Place {
  Sequence sequence;
  int head, first_query, first_key;

  static FA_DEVICE Place of(const KeyBlock& block, const Step& step, int row, int col) {
    return {block.sequence, step.head, step.first_query + col, block.first_key + row};
  }
};

// One warp's 16 keys against one step's queries. Each function's `place()` gives a Place, and is
// called only when positions matter.
template <class Element, class Traits, int kQueries, class Stats = SharedStats<kQueries>>
struct ScoreGradient {
  using Scores = Accumulator<kQueries>;
  using Modifier = ScoreModifier<Traits>;
  using Program = ProgramOf<Traits>;

  struct Inputs : FragmentInputs<Traits, kQueries, true> {
    Operand<Element, kQueries> weights;  // with kKeepsScores: P, before dropout
  };

  // Whether making P takes so many registers that dP should not be under way yet.
  static constexpr bool kIsCrowded = Modifier::kHasDerivative || Program::kScores;
  // A captured tensor's gradient may need more than dS tells. The scores then stay in their
  // registers, and dS is made from the rounded P.
  static constexpr bool kKeepsScores =
      Program::kGradients > 0 && (Program::kLearnsFromScore || Modifier::kHasDerivative);

  const Problem& problem;
  Stats stats;
  Inputs& inputs;

  // Comes first, and is best called before waiting for S.
  template <class Where>
  FA_DEVICE void prepare(Where place) const {
    if constexpr (Traits::program || Traits::dropout) {
      const Place at = place();
      inputs.prepare(problem, {at.sequence.batch, at.head, at.first_query & -kFragmentRows,
                               at.first_key & -kFragmentRows});
    }
  }

  // Returns P. Leaves in `scores` the gains: P times the modifier's derivative, in fp32.
  // Without kDrops, the caller applies dropout to P.
  template <bool kDrops = true, class Where>
  FA_DEVICE Operand<Element, kQueries> recompute_weights(Scores& scores, SlowPaths slow_paths,
                                                         Where place) const {
    Scores weights = scores, derivatives;
    make_weights(weights, derivatives, slow_paths, place);
    Operand<Element, kQueries> rounded = to_operand<Element>(weights);
    if constexpr (kKeepsScores) inputs.weights = rounded;
    if constexpr (kDrops) inputs.drop(rounded);
    if constexpr (!kKeepsScores) scores = times_derivatives(weights, derivatives);
    return rounded;
  }

  // Returns dS = gains * (dP - delta). The softmax scale is applied later, to dK and dQ.
  // Where a block's dS is made twice, only one of the two `learns`.
  template <class Where>
  FA_DEVICE Operand<Element, kQueries> score_gradients(const Scores& scores, Scores d_weights,
                                                       Where place, bool learns = true) const {
    const Scores gains = kKeepsScores ? to_accumulator(inputs.weights) : scores;
    inputs.drop(d_weights);
    d_weights.for_each(
        [&](float& value, int r, int c) { value = gains.at(r, c) * stats.less_delta(value, c); });
    if constexpr (Program::kGradients > 0) {
      if (learns) learn(scores, d_weights, place());
    }
    return to_operand<Element>(d_weights);
  }

 private:
  template <class Where>
  FA_DEVICE void make_weights(Scores& scores, Scores& derivatives, SlowPaths slow_paths,
                              Where place) const {
    if constexpr (Modifier::kMakesLogits) make_logits(scores, derivatives, place());
    float scale = Modifier::scale_log2(problem);
    if (slow_paths.references) [[unlikely]]
      stats.subtract_references(scores, scale);
    if constexpr (Traits::block_list) {
      if (slow_paths.mask) inputs.hide(problem, scores);
    }
    if (needs_range_mask(slow_paths)) hide(scores, place());

    scores.for_each(
        [&](float& score, int, int c) { score = ptx::exp2(stats.exponent(score, scale, c)); });
  }

  // Past the last query, a program may give a NaN, which the stats there would not turn into 0.
  FA_DEVICE bool needs_range_mask(SlowPaths slow_paths) const {
    if constexpr (!Traits::program) return slow_paths.mask;
    const Position end = inputs.corner.moved(kFragmentRows, kQueries);
    return (kHasMask<Traits> && slow_paths.mask) ||
           ptx::any_lane(end.query > problem.seq_q || end.key > problem.seq_k);
  }

  // A program's derivative may be NaN where a score is hidden.
  static FA_DEVICE Scores times_derivatives(Scores values, const Scores& derivatives) {
    if constexpr (Modifier::kHasDerivative) {
      values.for_each([&](float& value, int r, int c) {
        if (!Program::kHasDerivative || value != 0) value *= derivatives.at(r, c);
      });
    }
    return values;
  }

  static FA_DEVICE Index query_of(const Place& place, int c) {
    return {place.first_query + lane_column(), Scores::column_offset(c)};
  }

  FA_DEVICE void make_logits(Scores& scores, Scores& derivatives, const Place& place) const {
    const Modifier modifier(problem, place.sequence, place.head);
    const auto modify = [&](int r, int c, int held, const auto& terms) {
      const Index query = query_of(place, c), key{place.first_key + lane_row(r)};
      const Logit logit = modifier(problem, scores.at(r, held), query, key, terms);
      scores.at(r, held) = logit.value;
      derivatives.at(r, held) = logit.derivative;
    };
    const auto entries = inputs.matrix.arrange();
    inputs.terms.for_each(problem, inputs.corner, entries, modify, scores, derivatives);
  }

  // With kKeepsScores, it also applies the modifier's derivative to `d_logits`.
  FA_DEVICE void learn(Scores scores, Scores& d_logits, const Place& place) const {
    const Modifier modifier(problem, place.sequence, place.head);
    typename decltype(inputs.matrix)::Entries entries{};
    if constexpr (kKeepsScores) entries = inputs.matrix.arrange();
    const auto add_to = [&](auto* sums, int r, int c, int held, const auto& terms) {
      const Index query = query_of(place, c), key{place.first_key + lane_row(r)};
      const float score = modifier.before_program(problem, scores.at(r, held), query, key).value;
      float& d_logit = d_logits.at(r, held);
      Program::learn(problem, terms, score, d_logit, sums);
      if constexpr (kKeepsScores && Modifier::kHasDerivative) {
        const float slope = modifier(problem, scores.at(r, held), query, key, terms).derivative;
        d_logit = d_logit == 0 ? 0 : d_logit * slope;
      }
    };
    if constexpr (Program::kLearnsEachScore && Program::kScoreColumns == kAllColumns &&
                  Program::kInlined) {
      // Sixteen columns at a time, so that few addresses are held. Hidden squares are skipped.
      const GradientScatter scatters[Program::kGradients] = {};
      FA_UNROLL for (int first = 0; first < Scores::kLaneCols; first += 4) {
        bool matters = false;
        FA_UNROLL for (int i = 0; i < 8; i++)
          matters |= d_logits.at(i % 2, first + i / 2) != 0;
        if (!ptx::any_lane(matters)) continue;
        FA_UNROLL for (int i = 0; i < 8; i++) {
          const int r = i % 2, c = first + i / 2;
          add_to(scatters, r, c, c,
                 inputs.terms.at(problem, inputs.corner, r, c, entries.at(r, c)));
        }
      }
    } else {
      // A sum for each row, so that a tensor which depends only on the key gets runs of one
      // address.
      GradientSum sums[kLaneRows][Program::kGradients];
      const auto add = [&](int r, int c, int held, const auto& terms) {
        add_to(sums[r], r, c, held, terms);
      };
      inputs.terms.for_each(problem, inputs.corner, entries, add, scores, d_logits);
      FA_UNROLL for (int i = 0; i < Program::kGradients; i++)
        sums[0][i].finish_with(sums[1][i]);
    }
  }

  FA_DEVICE void hide(Scores& scores, const Place& place) const {
    const PerRow<int> keys{place.first_key + lane_row(0), place.first_key + lane_row(1)};
    mask_queries(Visibility<Traits>{problem, place.sequence}, keys)
        .apply(scores, place.first_query);
  }
};

}  // namespace fa::backward
