// The loop of a warpgroup that holds 64 keys' dK and dV while tiles of queries stream by.
//
// All matrices of scores are transposed, so that P and dS feed the sums from registers. In a step:
//
//   P = exp(K · Qᵀ - LSE)    dV += P · dO    dS = P * (V · dOᵀ - delta)    dK += dS · Q
#pragma once

#include "cuda/kernels/common/key_sums.cuh"
#include "cuda/kernels/common/weights.cuh"
#include "cuda/kernels/common/widen.cuh"
#include "cuda/kernels/sm90/backward/products.cuh"
#include "cuda/kernels/sm90/backward/state.cuh"

namespace onepass::cuda {

template <BackwardConfig kConfig>
class KeyLoop {
 public:
  using Shared = BackwardState<kConfig>;

  KeyLoop(Shared& shared, const BackwardParams& params, int slab)
      : shared_(shared),
        params_(params),
        slab_(slab),
        keys_(shared.keys()),
        values_(shared.values()),
        queries_(shared.queries()),
        douts_(shared.douts()),
        dscores_(shared.dscores()),
        biases_(shared.biases()),
        dropout_(first_dropout_stream(params.variant)) {}

  void run(const Job& job, int steps) {
    const Visibility::Reach& seeing = job.slab_steps[slab_];
    const Range seen{uniform(seeing.any.begin), uniform(seeing.any.end)};
    const int sweep_steps = uniform(job.sweep_steps);
    const Range unmasked{uniform(seeing.all.begin), uniform(seeing.all.end)};
    dk_ = {};
    dv_ = {};

    keys_.acquire();
    if constexpr (kSumsDk) values_.acquire();
    int sweep = 0;
    int step = -1;
#pragma unroll 1
    for (int taken = 0; taken < steps; ++taken) {
      bool is_partial = false;
      if constexpr (kVariant.sparse) {
        queries_.acquire();
        const StepNote note = shared_.notes[queries_.index()];
        is_partial = uniform(note.is_partial) != 0;
        for (step = uniform(note.index) - sweep * sweep_steps; step >= sweep_steps; ++sweep) {
          step -= sweep_steps;
        }
      } else if (++step == sweep_steps) {
        step = 0;
        ++sweep;
      }
      if (seen.contains(step)) {
        visit({job.item, slab_, sweep, step, /*masked=*/!unmasked.contains(step), is_partial});
      } else {
        skip();
      }
    }
    if constexpr (kSumsDk) values_.release();
    keys_.release();
    write_gradients(job.item);
  }

 private:
  static constexpr int kQueries = kConfig.query_rows;
  static constexpr bool kSumsDk = kConfig.sums_dk;
  static constexpr bool kSumsDv = kConfig.sums_dv;
  using Scores = Accumulator<kQueries>;
  using Weights = Operand<kQueries>;
  using Kept = KeptSlots<kQueries>;
  /// They are loaded before a product starts, or the loads would queue behind it.
  using Numbers = typename PerQuery<kQueries>::Held;

  /// One product after another. The other two warpgroups keep the tensor cores busy.
  void visit(const KeyRows& rows) {
    SeenSlots<kQueries> seen;
    if constexpr (kVariant.sparse) {
      if (rows.is_partial) seen.ask(params_.variant, StepPlaces(params_.planner, rows));
    }
    Scores scores;
    const Numbers lses(queries_.acquire().lse);
    multiply_transposed_async(scores, slab_of(keys_.slot()), shared_.tile_at(queries_));
    const Kept kept(dropout_, params_, rows);
    wait_for<0>(scores);
    const Weights sloped = weigh<kConfig>(scores, lses, acquire_bias(), seen, params_, rows);
    release_bias();
    Weights weights = narrow<kConfig.dtype>(scores);

    if constexpr (kSumsDk) {
      Weights dscores =
          score_gradients(weights, kConfig.two_weights() ? sloped : weights, kept, rows);
      start_sum(dk_, dscores, shared_.tile_at(queries_));
      if constexpr (kConfig.sums_dq) share(dscores);
      wait_for<0>(dk_);
      queries_.release();
    } else {
      queries_.release();
      douts_.acquire();
      kept.drop_others(weights);
      start_sum(dv_, weights, shared_.tile_at(douts_));
      wait_for<0>(dv_);
      douts_.release();
    }
  }

  /// Returns dS, whose arithmetic hides under P · dO. `factors` are P as rounded for that product,
  /// because registers do not hold P and dP at once in float32. Under dropout dS needs what that
  /// product must not get, so the product starts later.
  Weights score_gradients(Weights& probabilities, const Weights& factors, const Kept& kept,
                          const KeyRows& rows) {
    constexpr bool kOverlapsDv = kSumsDv && !kVariant.dropout;
    Scores gradients;
    const Numbers deltas(queries_.slot().deltas);
    douts_.acquire();
    // With one beginning for both products, P is narrowed before dP takes the scores' registers.
    pin(probabilities);
    if constexpr (kOverlapsDv) pin(dv_);
    multiply_transposed_async(gradients, slab_of(values_.slot()), shared_.tile_at(douts_));
    if constexpr (kOverlapsDv) {
      accumulate_pieces_async(dv_, probabilities, shared_.tile_at(douts_));
    }
    wait_for<kOverlapsDv ? 1 : 0>(gradients);
    if constexpr (!kSumsDv) douts_.release();
    differentiate<kConfig>(gradients, deltas, probabilities, factors, kept, params_, rows);
    pin(gradients);
    if constexpr (kSumsDv && !kOverlapsDv) {
      kept.drop_others(probabilities);
      start_sum(dv_, probabilities, shared_.tile_at(douts_));
    }
    // The loop of either wait also keeps ptxas from moving the next one up.
    if constexpr (kConfig.sums_dq) {
      dscores_.await_empty();
    } else {
      keys_.acquire();
    }
    if constexpr (kSumsDv) {
      wait_for<0>(dv_);
      douts_.release();
    }
    return narrow<kConfig.dtype>(gradients);
  }

  auto acquire_bias() {
    if constexpr (kConfig.bias_stages > 0) {
      return BiasFragments<kQueries>::of_keys(biases_.acquire(), params_.variant.bias, warps_row());
    } else {
      return BiasElements{params_.variant.bias};
    }
  }

  void release_bias() {
    if constexpr (kConfig.bias_stages > 0) biases_.skip();
  }

  /// Lets a step go by in which no query sees this slab's keys.
  void skip() {
    douts_.acquire();  // Where the tiles swap, only this shows that the last Q is done with.
    queries_.skip();
    release_bias();
    douts_.release();
    if constexpr (kConfig.sums_dq) {
      dscores_.await_empty();
      share({});
    }
  }

  template <int kColumns, typename Tile>
  static void start_sum(Accumulator<kColumns>& sum, Weights& weights, const Tile& rows) {
    pin(sum);
    pin(weights);
    begin_product();
    accumulate_pieces_async(sum, weights, rows);
  }

  /// Gives dS to the warpgroup that sums dQ, which also publishes it to the tensor cores.
  void share(const Weights& dscores) {
    store_operand(dscores, dscores_.slot(), warps_row());
    sync_warp();
    dscores_.filled().arrive();
    dscores_.advance();
  }

  void write_gradients(const KeyItem& item) {
    const KeySums rows(params_, item, warps_row(), kConfig.key_sum_columns());
    rows.await_turn(/*terms_in_part=*/1);
    if constexpr (kSumsDk) rows.join(dk_, 0);
    if constexpr (kSumsDv) rows.join(dv_, kSumsDk ? kConfig.head_dim : 0);
    rows.pass_turn();
    if constexpr (kSumsDk) {
      rows.store<kConfig.dtype>(dk_, params_.scales.scale, params_.dk, shared_.exchange());
    }
    if constexpr (kSumsDv)
      rows.store<kConfig.dtype>(dv_, weight_scale<kConfig>(params_), params_.dv,
                                shared_.exchange());
  }

  template <typename Tile>
  [[nodiscard]] SlabOf<Tile> slab_of(const Tile& tile) const {
    int slab = slab_;
    asm volatile("" : "+r"(slab));  // Or every descriptor is kept in a register of its own.
    return {tile, slab};
  }

  /// The warp's first row in the block of keys.
  [[nodiscard]] static int warps_row() {
    return (thread_index() / kWarpThreads - kWarpgroupWarps) * kWarpRows;
  }

  Shared& shared_;
  const BackwardParams& params_;
  int slab_;
  typename Shared::Keys::Cursor keys_;
  typename Shared::Values::Cursor values_;
  typename Shared::Queries::Cursor queries_;
  typename Shared::Douts::Cursor douts_;
  typename Shared::Dscores::Cursor dscores_;
  typename Shared::Biases::Cursor biases_;
  DropoutStream dropout_;

  Accumulator<kConfig.head_dim> dk_{};
  Accumulator<kConfig.value_dim> dv_{};
};

}  // namespace onepass::cuda
