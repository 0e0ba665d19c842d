// The shared memory of the backward kernel of every GPU but Hopper.
#pragma once

#include "cuda/kernels/common/schedule.cuh"
#include "cuda/kernels/common/weights.cuh"
#include "cuda/kernels/sm80/backward_steps.cuh"
#include "cuda/kernels/sm80/shapes.cuh"

namespace onepass::cuda {

/// One slab's weights, in the register layout that their writer and their reader share.
template <int kQueries>
class GivenWeights {
 public:
  void store(const Operand<kQueries>& weights) {
    unrolled<kSteps>([&](int step) { words_[step][rank()] = weights.step[step]; });
  }

  [[nodiscard]] Operand<kQueries> load() const {
    Operand<kQueries> weights;
    unrolled<kSteps>([&](int step) { weights.step[step] = words_[step][rank()]; });
    return weights;
  }

 private:
  static constexpr int kSteps = Operand<kQueries>::kSteps;

  static int rank() { return thread_index() % kWarpgroupThreads; }

  Words<4> words_[kSteps][kWarpgroupThreads];
};

/// dS on its way from the warps that hold it by keys to those that take it by queries. Each 8 x 8
/// matrix is contiguous, so that neither side meets a bank twice.
template <int kKeys, int kQueries>
class TransposedScores {
 public:
  /// For the 16 keys from `first_key` on.
  void store(int first_key, const Operand<kQueries>& dscores) {
    unrolled<kQueries / 4>([&](int index) {
      const int word = index % 4;
      const int mirrored = word / 2 + word % 2 * 2;
      words_[first_key / kStepDepth][index / 4][mirrored][lane_index()] =
          dscores.step[index / 4].word[word];
    });
  }

  /// One step of keys of the left operand whose rows are a tile of 16 queries.
  [[nodiscard]] Words<4> load(int query_tile, int step) const {
    return load_matrices_transposed(shared_address(words_[step][query_tile]) + 16 * lane_index());
  }

 private:
  alignas(16) unsigned words_[kKeys / kStepDepth][kQueries / kWarpRows][4][kWarpThreads];
};

template <BackwardConfig kConfig>
struct GradientState {
  static constexpr int kSlabs = GradientShape{kConfig}.slabs();
  static constexpr int kKeys = kSlabs * kSlabRows;
  static constexpr int kQueries = kConfig.query_rows;

  /// The operands of scores, or of their gradients: K and Q, or V and dO.
  template <int kColumns>
  struct Operands {
    SharedTile<kKeys, kColumns> of_keys;
    SharedTile<kQueries, kColumns> of_queries;
  };

  Operands<kConfig.head_dim> keys_and_queries;
  Operands<kConfig.value_dim> values_and_douts;
  /// The weights of dS, and then those of the bias's gradient if they differ.
  GivenWeights<kQueries> weights[GradientShape{kConfig}.given_weights()][kSlabs];
  KeptSlots<kQueries> kept[kSlabs][kVariant.dropout ? kWarpgroupThreads : 1];
  TransposedScores<kKeys, kQueries> dscores;
  PerQuery<kQueries> lse;  ///< +inf for a query that is absent or has no key.
  PerQuery<kQueries> deltas;
  StepPlans plans;
  int has_turn;  ///< The step's earlier terms were in when it began.
  /// The job in hand, the next, and the last, whose gradients slower warps may still be storing.
  Job jobs[4];
  RunWindow runs[kWarpThreads];
};

}  // namespace onepass::cuda
