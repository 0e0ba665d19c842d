// dQ in a pass of its own, for sparse masks. It is the prefill kernel with another loop: a
// warpgroup holds 64 queries with their dO and dQ, while the visible blocks of keys stream by.
//
//   P = exp(Q · Kᵀ - LSE)    dS = P * (dO · Vᵀ - delta)    dQ += dS · K
//
// That makes P and dS a second time. But a mask's blocks of keys reach a tile of queries at uneven
// times, and waiting for their turns at its sum would cost more.
#pragma once

#include "cuda/kernels/common/scores.cuh"
#include "cuda/kernels/common/store_rows.cuh"
#include "cuda/kernels/sm90/shared_state.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"

namespace onepass::cuda {

template <ForwardConfig kConfig>
class DqLoop {
 public:
  using Shared = SharedState<kConfig>;

  DqLoop(Shared& shared, const ForwardParams& params, int warpgroup)
      : shared_(shared),
        params_(params),
        warpgroup_(warpgroup),
        turns_(warpgroup),
        queries_(shared.queries(warpgroup)),
        keys_(shared.keys()),
        values_(shared.values()),
        notes_(shared.notes()) {}

  void run(const typename Shared::Work& work) {
    const Slab& slab = work.slabs[warpgroup_];
    const bool has_rows = uniform(slab.keys) > 0;
    const int first_query = uniform(slab.queries.begin);
    const Range unmasked{uniform(slab.unmasked_blocks.begin), uniform(slab.unmasked_blocks.end)};
    turns_.enable(uniform(work.in_turns) != 0);
    load_statistics(work.item, slab);
    dq_ = {};

    queries_.acquire();
#pragma unroll 1
    for (int later = uniform(work.blocks) - 1; later >= 0; --later) {
      const BlockNote note = Shared::take_note(notes_, later);
      if (has_rows) {
        visit({work.item, slab, note.block, /*masked=*/!unmasked.contains(note.block),
               note.coverage_at(first_query)});
      } else {
        keys_.skip();
        values_.skip();
      }
    }
    queries_.release(kConfig.slabs);
    if (has_rows) store(work.item, slab);
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;

  /// The other warpgroup's products run under this one's arithmetic.
  void visit(const SlabBlock& at) {
    const SeenKeys<kKeys> seen = seen_in<kConfig, kKeys>(params_, at);
    Accumulator<kKeys> weights;
    Accumulator<kKeys> gradients;
    keys_.acquire();
    values_.acquire();
    turns_.take([&] {
      multiply_transposed_async(weights, Shared::q_in(queries_.slot()), keys_.slot());
      multiply_transposed_async(gradients, Shared::dout_in(queries_.slot()), values_.slot());
    });
    wait_for<1>(weights);
    weights.for_each([&](float& x, int half, int) {
      x = power_of_two(x * params_.scores.to_bits - lse_bits_[half]);
    });
    apply_masks<kConfig>(weights, params_, at, seen, /*hidden=*/0);

    wait_for<0>(gradients);
    values_.release();
    gradients.for_each(
        [&](float& x, int half, int slot) { x = (x - deltas_[half]) * weights.at(half, slot); });
    Operand<kKeys> dscores = narrow<kConfig.dtype>(gradients);
    accumulate_async(dq_, dscores, keys_.slot());
    wait_for<0>(dq_);
    keys_.release();
  }

  /// A row that is absent, or sees no key, gets weights of 0.
  void load_statistics(const WorkItem& item, const Slab& slab) {
    const Span& span = item.sequence.queries;
    unrolled<2>([&](int half) {
      const int query = slab.queries.begin + row_in_slab(half);
      const auto of_row = [&](const HeadsView& view, float absent) {
        if (query >= span.length) return absent;
        return *view.row<float>(span.batch, span.first_row + query, item.first_head);
      };
      const float lse = of_row(params_.lse, -kInfinity);
      const float delta = of_row(params_.dq_pass.deltas, 0);
      lse_bits_[half] = lse == -kInfinity ? kInfinity : lse * (1 / kLn2);
      deltas_[half] = lse == -kInfinity ? 0 : delta;
    });
  }

  void store(const WorkItem& item, const Slab& slab) {
    const Span& span = item.sequence.queries;
    const int token = span.first_row + slab.queries.begin;
    store_rows<kConfig.dtype>(
        dq_, params_.scores.to_nats, shared_.exchange(),
        {.first_row = params_.out.row<unsigned short>(span.batch, token, item.first_head),
         .row_stride = params_.out.token_stride,
         .rows = slab.queries.size(),
         .columns = params_.dq_pass.columns},
        row_in_slab(0));
  }

  Shared& shared_;
  const ForwardParams& params_;
  int warpgroup_;
  Turns<kConfig.slabs> turns_;
  typename Shared::QueryCursor queries_;
  typename Shared::KeyCursor keys_;
  typename Shared::ValueCursor values_;
  typename Shared::Notes::Cursor notes_;

  PerRow<float> lse_bits_{};
  PerRow<float> deltas_{};
  Accumulator<kConfig.head_dim> dq_{};
};

}  // namespace onepass::cuda
