// The backward kernel's shared memory: the rings between its warps.
#pragma once

#include "cuda/kernels/common/key_jobs.cuh"
#include "cuda/kernels/common/query_statistics.cuh"
#include "cuda/kernels/sm90/optional_ring.cuh"
#include "cuda/kernels/sm90/quad_exchange.cuh"
#include "cuda/kernels/sm90/sync.cuh"

namespace onepass::cuda {

/// Under a sparse mask: which of the planner's steps comes next.
struct alignas(8) StepNote {
  int index;
  int is_partial;
};

/// Each barrier here ends one phase in each lap of the ring.
struct Delivery {
  QueryTarget to;
  Barrier may_add;  ///< The earlier terms are in.
  Barrier added;
};

template <typename Slot, int kSlots>
struct Ring {
  using Cursor = RingCursor<Slot, kSlots>;
  using Slots = Slot[kSlots];
  using Barriers = RingBarriers<kSlots>;
};

template <BackwardConfig kConfig>
struct BackwardState {
  static constexpr int kQueries = kConfig.query_rows;
  static constexpr int kKeyWarps = kKeySlabs * kWarpgroupWarps;
  static constexpr int kQueryWarps = kConfig.sums_dq ? kWarpgroupWarps : 0;
  /// Without dK the ring of V is idle, and without dQ that of dS.
  static constexpr int kValueRows = kConfig.sums_dk ? kItemKeys : 1;

  using QueryTile = SharedTile<kQueries, kConfig.head_dim>;
  using DoutTile = SharedTile<kQueries, kConfig.value_dim>;

  struct QueryStep {
    QueryTile tile;
    /// In `kLseUnit`s, and +inf for a query that is absent or has no key.
    PerQuery<kQueries> lse;
    PerQuery<kQueries> deltas;
  };

  using Keys = Ring<SharedTile<kItemKeys, kConfig.head_dim>, kConfig.key_stages>;
  using Values = Ring<SharedTile<kValueRows, kConfig.value_dim>, kConfig.value_stages>;
  using Queries = Ring<QueryStep, kConfig.query_stages>;
  using Douts = Ring<DoutTile, kConfig.dout_stages>;
  using Dscores =
      Ring<SharedTile<kConfig.sums_dq ? kItemKeys : 1, kQueries>, kConfig.dscore_stages>;
  using Biases = OptionalRing<SharedTile<kQueries, kItemKeys>, kConfig.bias_stages>;
  using Jobs = Ring<Job, 4>;
  using Deliveries = Ring<Delivery, 4>;

  typename Keys::Slots key_slots;
  typename Values::Slots value_slots;
  typename Queries::Slots query_slots;
  typename Douts::Slots dout_slots;
  typename Dscores::Slots dscore_slots;
  [[no_unique_address]] Biases bias_slots;
  QuadExchange<4> exchanges[kKeyWarps + kQueryWarps];
  Jobs::Slots job_slots;
  Deliveries::Slots delivery_slots;
  StepNote notes[kConfig.query_stages];  ///< They come and go with the queries.

  typename Keys::Barriers key_barriers;
  typename Values::Barriers value_barriers;
  typename Queries::Barriers query_barriers;
  typename Douts::Barriers dout_barriers;
  typename Dscores::Barriers dscore_barriers;
  Jobs::Barriers job_barriers;
  Deliveries::Barriers delivery_barriers;
  typename Biases::Barriers bias_barriers;
  Barrier job_wanted;  ///< The query loader is about to run out of work.

  typename Keys::Cursor keys() { return {key_slots, key_barriers}; }
  typename Values::Cursor values() { return {value_slots, value_barriers}; }
  typename Queries::Cursor queries() { return {query_slots, query_barriers}; }
  typename Douts::Cursor douts() { return {dout_slots, dout_barriers}; }
  typename Dscores::Cursor dscores() { return {dscore_slots, dscore_barriers}; }
  Jobs::Cursor jobs() { return {job_slots, job_barriers}; }
  Deliveries::Cursor deliveries() { return {delivery_slots, delivery_barriers}; }
  typename Biases::Cursor biases() { return bias_slots.cursor(bias_barriers); }

  QueryTile& tile_at(const typename Queries::Cursor& cursor) {
    return swapped(cursor.slot().tile, dout_slots[0], cursor.parity());
  }

  DoutTile& tile_at(const typename Douts::Cursor& cursor) {
    return swapped(cursor.slot(), query_slots[0].tile, cursor.parity());
  }

  /// The calling warp's own.
  QuadExchange<4>& exchange() { return exchanges[thread_index() / kWarpThreads - kWarpgroupWarps]; }

  /// The whole block calls this.
  void init() {
    if (thread_index() < kWarpThreads && elected()) {
      job_barriers.init(kKeyWarps + kQueryWarps + (kConfig.sums_dq ? 3 : 1));
      key_barriers.init(kKeyWarps + kQueryWarps);
      value_barriers.init(kKeyWarps);
      query_barriers.init(kKeyWarps, 2);  // The tile and its statistics arrive apart.
      dout_barriers.init(kKeyWarps);
      dscore_barriers.init(kWarpgroupWarps, kKeyWarps);
      delivery_barriers.init(1);
      for (auto& delivery : delivery_slots) {
        delivery.may_add.init(1);
        delivery.added.init(kWarpgroupWarps);
      }
      job_wanted.init(1);
      bias_barriers.init(kKeyWarps);
    }
    publish_to_async_units();
    sync_block();
  }

  /// Calls `body(job, steps)` with each job of this block.
  template <typename Body>
  void for_each_job(Body body) {
#pragma unroll 1
    for (auto cursor = jobs();; cursor.release()) {
      const Job& job = cursor.acquire();
      const int steps = uniform(job.steps);
      if (steps == Job::kNoMore) return;
      body(job, steps);
      sync_warp();
    }
  }

 private:
  template <typename Tile, typename Other>
  static Tile& swapped(Tile& own, Other& other, int parity) {
    static_assert(!kConfig.swaps_tiles() ||
                  (sizeof(own) == sizeof(other) && kConfig.dout_stages == 1));
    return kConfig.swaps_tiles() && parity != 0 ? reinterpret_cast<Tile&>(other) : own;
  }
};

}  // namespace onepass::cuda
