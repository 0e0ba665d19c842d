// The backward kernel of every GPU but Hopper: one persistent block on each multiprocessor, which
// holds a block of keys at a time while tiles of queries stream by. docs/ampere.md gives its
// bounds.
//
// One warpgroup sums dV and the other dK, so that each warp has the registers for 32 keys. Scores
// are transposed, so that P and dS feed those sums from registers. The block meets twice in a step:
//
//   dV's side                          dK's side
//   P = exp(K · Qᵀ - LSE)              dP = V · dOᵀ
//   ---------------------------------------------------------------
//   dV += P · dO                       dS = P * (dP - delta)    dK += dS · Q
//   ---------------------------------------------------------------
//   waits for the next Q               dQ = dS · K
//
// The host defines `kBackward` before it includes this file.
#pragma once

#include "cuda/kernels/common/key_sums.cuh"
#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/team.cuh"
#include "cuda/kernels/common/weights.cuh"
#include "cuda/kernels/sm80/backward_queries.cuh"

namespace onepass::cuda {

/// Each side loads the operands of its own first product. dV's side has time to spare, so its
/// warps do a chore each.
enum class Chore : char { kPlan, kLoadStatistics, kAwaitTurns, kPassTurns };

template <BackwardConfig kConfig, bool kSumsDv>
class GradientLoop {
 public:
  using Shared = GradientState<kConfig>;

  GradientLoop(Shared& shared, const BackwardParams& params) : shared_(shared), params_(params) {}

  /// A job's loads start before the gradients of the job before it are written.
  void run() {
#pragma unroll 1
    for (unsigned count = 0;; ++count) {
      Job& job = shared_.jobs[count % 4];
      const unsigned last_place = place_ - 1;
      place_ = round_up<unsigned>(place_, StepPlans::kBatch);
      if (has(Chore::kPlan)) find(job, /*is_first=*/count == 0);
      sync_block();
      const int steps = uniform(job.steps);
      if (steps > 0) start_loads(job.item);
      if (count > 0) finish(shared_.jobs[(count - 1) % 4], last_place);
      if (steps == Job::kNoMore) return;

      unrolled<kSlabs>([&](int slab) { sums_[slab] = {}; });
#pragma unroll 1
      for (int taken = 0; taken < steps; ++taken, ++place_) take_step(job, taken, steps);
    }
  }

 private:
  static constexpr int kSlabs = Shared::kSlabs;
  static constexpr int kQueries = kConfig.query_rows;
  static constexpr int kColumns = kSumsDv ? kConfig.value_dim : kConfig.head_dim;
  static constexpr int kLastWeights = GradientShape{kConfig}.given_weights() - 1;
  static constexpr DType kType = kConfig.dtype;
  using Side = Team<kWarpgroupThreads, kSumsDv ? 1 : 2>;
  using Copy = DenseCopy<kWarpgroupThreads>;
  using Numbers = typename PerQuery<kQueries>::Held;
  using Scores = Accumulator<kQueries>[kSlabs];
  using Weights = Operand<kQueries>[kSlabs];

  [[nodiscard]] const StepPlan& plan() const { return shared_.plans[place_]; }

  [[nodiscard]] KeyRows rows_of(const Job& job, int slab) const {
    return {job.item,
            slab,
            plan().sweep,
            plan().step,
            any_lane(plan().masked[slab]),
            kVariant.sparse && any_lane(plan().is_partial)};
  }

  void take_step(const Job& job, int taken, int steps) {
    if constexpr (kSumsDv) {
      sum_dv(job, taken);
      // The ring's other batch is free once the turn of its last step has been passed.
      const int next_batch = taken - 1 + StepPlans::kBatch;
      if (taken % StepPlans::kBatch == 1 && next_batch < steps && has(Chore::kPlan)) {
        shared_.plans.template fill<kConfig>(place_ - 1 + StepPlans::kBatch, afresh(params_), job,
                                             next_batch, walk_);
      }
    } else {
      sum_dk(job);
    }
    const Copy next = copy_for(shared_.plans[place_ + 1]);
    sync_block();
    if (taken + 1 < steps) next.start(operands().of_queries);
    if constexpr (!kSumsDv)
      QueryTerm<kConfig>(shared_, params_, plan().target).deliver(Side::warp());
  }

  void sum_dv(const Job& job, int taken) {
    const QueryTarget& target = plan().target;
    if (has(Chore::kLoadStatistics)) {
      StepStatistics<kConfig>(params_, plan().statistics, target.rows).write_to(shared_);
    } else if (has(Chore::kAwaitTurns)) {
      shared_.has_turn = has_terms(target.counter, target.earlier_terms) ? 1 : 0;
    }

    Scores scores;
    multiply(scores);
    Weights probabilities;
    unrolled<kSlabs>(
        [&](int slab) { probabilities[slab] = give_weights(scores[slab], rows_of(job, slab)); });
    sync_block();

    if (taken > 0) pass_turn(place_ - 1);
    accumulate_held<kType, kQueries>(sums_, probabilities, shared_.values_and_douts.of_queries);
    if (has(Chore::kAwaitTurns) && any_lane(shared_.has_turn == 0)) {
      await_terms(target.counter, target.earlier_terms);
    }
  }

  /// Gives the other side what dS needs, and returns the weights of dV.
  Operand<kQueries> give_weights(Accumulator<kQueries>& scores, const KeyRows& rows) {
    SeenSlots<kQueries> seen;
    if (rows.is_partial) seen.template ask<16>(params_.variant, StepPlaces(params_.planner, rows));
    const Operand<kQueries> sloped = weigh<kConfig>(
        scores, Numbers(shared_.lse), BiasElements{params_.variant.bias}, seen, params_, rows);
    Operand<kQueries> probabilities = narrow<kType>(scores);
    shared_.weights[0][rows.slab].store(kConfig.is_sloped() ? sloped : probabilities);
    if constexpr (kLastWeights > 0) shared_.weights[kLastWeights][rows.slab].store(probabilities);
    if constexpr (kVariant.dropout) {
      const KeptSlots<kQueries> kept(dropout_, params_, rows);
      shared_.kept[rows.slab][Side::rank()] = kept;
      kept.drop_others(probabilities);
    }
    return probabilities;
  }

  void sum_dk(const Job& job) {
    Scores gradients;
    multiply(gradients);
    sync_block();

    Weights dscores;
    unrolled<kSlabs>([&](int slab) {
      const KeptSlots<kQueries> kept = shared_.kept[slab][kVariant.dropout ? Side::rank() : 0];
      differentiate<kConfig>(gradients[slab], Numbers(shared_.deltas),
                             shared_.weights[kLastWeights][slab].load(),
                             shared_.weights[0][slab].load(), kept, params_,
                             {job.item, slab, plan().sweep, plan().step});
      dscores[slab] = narrow<kType>(gradients[slab]);
      shared_.dscores.store(slab * kSlabRows + first_row(), dscores[slab]);
    });
    accumulate_held<kType, kQueries>(sums_, dscores, shared_.keys_and_queries.of_queries);
  }

  void multiply(Scores& scores) {
    finish_copies();
    Side::sync();
    multiply_transposed<kType>(scores, operands().of_keys, first_row(), operands().of_queries);
  }

  /// Lets the next item add to a step's dQ. The block has met since this one's term was written.
  void pass_turn(unsigned place) {
    const QueryTarget& target = shared_.plans[place].target;
    if (has(Chore::kPassTurns) && !any_lane(target.is_last)) count_term(target.counter);
  }

  void finish(const Job& job, unsigned last_place) {
    if (any_lane(job.steps > 0)) pass_turn(last_place);
    unrolled<kSlabs>([&](int slab) {
      const KeySums rows(params_, job.item, slab * kSlabRows + first_row(),
                         kConfig.key_sum_columns());
      rows.await_turn(/*terms_in_part=*/2);
      rows.join(sums_[slab], kSumsDv ? kConfig.head_dim : 0);
      rows.pass_turn();
      QuadShuffle exchange;
      rows.template store<kType>(sums_[slab],
                                 kSumsDv ? weight_scale<kConfig>(params_) : params_.scales.scale,
                                 kSumsDv ? params_.dv : params_.dk, exchange);
    });
  }

  // Loading.

  /// For one warp.
  void find(Job& job, bool is_first) {
    const BackwardParams& params = afresh(params_);
    Schedule<BackwardParams, RunWindow&> schedule(params, shared_.runs);
    is_first ? schedule.start() : schedule.draw();
    if (!schedule.seek()) {
      job.steps = Job::kNoMore;
      return;
    }
    describe(job, schedule.item(), params);
    walk_ = {};
    if (any_lane(job.steps > 0))
      shared_.plans.template fill<kConfig>(place_, params, job, 0, walk_);
  }

  void start_loads(const KeyItem& item) {
    const CacheRows& source = kSumsDv ? params_.rows.k : params_.rows.v;
    const Span& span = item.sequence.keys;
    const Range tokens{.begin = item.keys.begin, .end = span.length};
    Copy(source, DenseRows::of(source, span, item.kv_head, tokens)).start(operands().of_keys);
    copy_for(plan()).start(operands().of_queries);
  }

  [[nodiscard]] Copy copy_for(const StepPlan& step) const {
    return kSumsDv ? Copy(params_.rows.q, {step.queries, step.target.rows})
                   : Copy(params_.rows.dout, {step.douts, step.target.rows});
  }

  auto& operands() {
    if constexpr (kSumsDv) {
      return shared_.keys_and_queries;
    } else {
      return shared_.values_and_douts;
    }
  }

  [[nodiscard]] bool has(Chore chore) const {
    return kSumsDv && any_lane(Side::rank() == static_cast<int>(chore) * kWarpThreads);
  }

  /// The warp's first row in each slab of keys.
  static int first_row() { return Side::rank() / kWarpThreads * kWarpRows; }

  Shared& shared_;
  const BackwardParams& params_;
  DropoutStream dropout_ = first_dropout_stream(params_.variant);

  StepWalk walk_;
  unsigned place_ = 0;  ///< Of the step in hand, in the ring of plans.
  Accumulator<kColumns> sums_[kSlabs]{};
};

extern "C" __global__ __launch_bounds__(GradientShape::kThreads, 1) void onepass_backward(
    const __grid_constant__ BackwardParams params) {
  extern __shared__ GradientState<kBackward> gradient_shared[];
  GradientState<kBackward>& shared = gradient_shared[0];
  static_assert(sizeof(shared) <= GradientShape{kBackward}.shared_bytes());
  static_assert(sizeof(shared) <= kTarget.shared_bytes(), "the tiles must fit in shared memory");

  let_next_kernel_start();
  wait_for_previous_kernel();
  if (uniform(thread_index() / kWarpgroupThreads) == 0) {
    GradientLoop<kBackward, /*kSumsDv=*/true>(shared, params).run();
  } else {
    GradientLoop<kBackward, /*kSumsDv=*/false>(shared, params).run();
  }
}

}  // namespace onepass::cuda
