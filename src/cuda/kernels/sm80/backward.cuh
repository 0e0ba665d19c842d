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
enum class Chore : char { kFindJobs, kLoadStatistics, kAwaitTurns, kPassTurns };

template <BackwardConfig kConfig, bool kSumsDv>
class GradientLoop {
 public:
  using Shared = GradientState<kConfig>;

  GradientLoop(Shared& shared, const BackwardParams& params) : shared_(shared), params_(params) {}

  /// A job's loads start before the gradients of the job before it are written.
  void run() {
    if (has(Chore::kPassTurns)) {
      for (QueryTarget& target : shared_.targets) target.is_last = true;
    }
#pragma unroll 1
    for (unsigned count = 0;; ++count) {
      Job& job = shared_.jobs[count % 4];
      if (has(Chore::kFindJobs)) find(job, /*is_first=*/count == 0);
      sync_block();
      const int steps = uniform(job.steps);
      if (steps > 0) start_loads(job);
      if (count > 0) finish(shared_.jobs[(count - 1) % 4]);
      if (steps == Job::kNoMore) return;

      unrolled<kSlabs>([&](int slab) { sums_[slab] = {}; });
      take_steps(job, steps);
    }
  }

 private:
  static constexpr int kSlabs = Shared::kSlabs;
  static constexpr int kQueries = kConfig.query_rows;
  static constexpr int kColumns = kSumsDv ? kConfig.value_dim : kConfig.head_dim;
  static constexpr int kLastWeights = GradientShape{kConfig}.given_weights() - 1;
  static constexpr DType kType = kConfig.dtype;
  using Side = Team<kWarpgroupThreads, kSumsDv ? 1 : 2>;
  using Loader = RowLoader<kWarpgroupThreads>;
  using Numbers = typename PerQuery<kQueries>::Held;
  using Scores = Accumulator<kQueries>[kSlabs];
  using Weights = Operand<kQueries>[kSlabs];

  struct StepPlace {
    int sweep = 0;
    int step = 0;
  };

  void take_steps(const Job& job, int steps) {
#pragma unroll 1
    for (int left = steps - 1; left >= 0; --left) {
      QueryTarget& target = shared_.targets[left % 2];
      if constexpr (kSumsDv) {
        sum_dv(job, target, shared_.targets[1 - left % 2]);
      } else {
        sum_dk(job);
      }
      if constexpr (kVariant.sparse) {
        if (left > 0) follow_mask(job);
      } else {
        const bool ends_sweep = ++place_.step == job.sweep_steps;
        place_ = {place_.sweep + (ends_sweep ? 1 : 0), ends_sweep ? 0 : place_.step};
      }
      const Loader next = loader_of(job.item);
      sync_block();

      if (left > 0) next.load(operands().of_queries, query_source());
      if constexpr (!kSumsDv) QueryTerm<kConfig>(shared_, params_, target).deliver(warp_);
    }
  }

  /// Moves to the next step that a sparse mask does not hide.
  void follow_mask(const Job& job) {
    if constexpr (kVariant.sparse) {
      walk_.advance(params_.planner, params_.variant.sparsity.tiles, job.item);
      place_ = {walk_.index() / job.sweep_steps, walk_.index() % job.sweep_steps};
    }
  }

  [[nodiscard]] KeyStep step_of(const KeyItem& item) const {
    return params_.planner.step(item, place_.sweep, place_.step);
  }

  [[nodiscard]] KeyRows rows_of(const Job& job, int slab) const {
    const bool masked = any_lane(!job.slab_steps[slab].all.contains(place_.step));
    return {job.item,    slab,   place_.sweep,
            place_.step, masked, kVariant.sparse && walk_.is_partial()};
  }

  void sum_dv(const Job& job, QueryTarget& target, QueryTarget& last_target) {
    bool has_turn = true;
    if (has(Chore::kLoadStatistics)) {
      StepStatistics<kQueries>(params_, job.item.sequence.queries, step_of(job.item))
          .write_to(shared_);
    } else if (has(Chore::kAwaitTurns)) {
      const QueryTarget to = target_of<kConfig>(params_, job.item, step_of(job.item));
      target = to;
      has_turn = has_terms(to.counter, to.earlier_terms);
    }

    Scores scores;
    multiply(scores);
    Weights probabilities;
    unrolled<kSlabs>(
        [&](int slab) { probabilities[slab] = give_weights(scores[slab], rows_of(job, slab)); });
    sync_block();

    pass_turn(last_target);
    accumulate_held<kType, kQueries>(sums_, probabilities, shared_.values_and_douts.of_queries);
    while (any_lane(!has_turn)) has_turn = has_terms(target.counter, target.earlier_terms);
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
                             {job.item, slab, place_.sweep, place_.step});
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

  /// Lets the next item add to a step's dQ, unless that is done. The block has met since this
  /// one's term was written.
  void pass_turn(QueryTarget& target) {
    if (!has(Chore::kPassTurns)) return;
    if (!any_lane(target.is_last)) count_term(target.counter);
    target.is_last = true;
  }

  void finish(const Job& job) {
    pass_turn(shared_.targets[0]);
    if constexpr (kSumsDv) Side::sync();  // The next job's first step may take that target's place.
    unrolled<kSlabs>([&](int slab) {
      const KeySums rows(params_, job.item, slab * kSlabRows + first_row(),
                         kConfig.head_dim + kConfig.value_dim);
      rows.await_turn(/*terms_in_part=*/2);
      rows.join(sums_[slab], kSumsDv ? kConfig.head_dim : 0);
      rows.pass_turn();
      QuadShuffle exchange;
      rows.template store<kType>(sums_[slab], kSumsDv ? dv_scale(params_) : params_.scales.scale,
                                 kSumsDv ? params_.dv : params_.dk, exchange);
    });
  }

  // Loading.

  /// For one warp.
  void find(Job& job, bool is_first) {
    Schedule<BackwardParams, RunWindow&> schedule(params_, shared_.runs);
    is_first ? schedule.start() : schedule.draw();
    if (schedule.seek()) {
      describe(job, schedule.item(), params_);
    } else {
      job.steps = Job::kNoMore;
    }
  }

  void start_loads(const Job& job) {
    const KeyItem& item = job.item;
    const CacheRows& source = kSumsDv ? params_.rows.k : params_.rows.v;
    const Span& span = item.sequence.keys;
    Loader(source, span, item.kv_head, {item.keys.begin, span.length})
        .load(operands().of_keys, source);
    place_ = {};
    walk_ = {};
    follow_mask(job);
    loader_of(item).load(operands().of_queries, query_source());
  }

  [[nodiscard]] Loader loader_of(const KeyItem& item) const {
    const KeyStep step = step_of(item);
    return {query_source(), item.sequence.queries, step.head, step.queries};
  }

  [[nodiscard]] const CacheRows& query_source() const {
    return kSumsDv ? params_.rows.q : params_.rows.dout;
  }

  auto& operands() {
    if constexpr (kSumsDv) {
      return shared_.keys_and_queries;
    } else {
      return shared_.values_and_douts;
    }
  }

  [[nodiscard]] bool has(Chore chore) const { return kSumsDv && warp_ == static_cast<int>(chore); }

  /// The warp's first row in each slab of keys.
  static int first_row() { return Side::rank() / kWarpThreads * kWarpRows; }

  Shared& shared_;
  const BackwardParams& params_;
  int warp_ = Side::warp();
  DropoutStream dropout_ = first_dropout_stream(params_.variant);

  StepWalk walk_;
  StepPlace place_;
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
