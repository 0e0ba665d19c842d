// How the kernels that split keys cut up a call, and the workspace that their pieces need.
#pragma once

#include <cstdint>

#include "core/call.hpp"
#include "cuda/arena.hpp"
#include "cuda/kernels/architectures.cuh"
#include "cuda/kernels/decode_config.cuh"
#include "cuda/kernels/decode_params.cuh"
#include "onepass/system.hpp"

namespace onepass::cuda {

/// The counters before this one are the prefill kernel's, which may run at the same time.
constexpr int kFirstArrivalCounter = 32;

/// Whether the layer's queries or outputs are too wide for one warp's registers.
[[nodiscard]] bool is_wide(const LayerKind& layer);

/// Throws `kUnsupported` if no kernel serves the layer.
[[nodiscard]] DecodeConfig decode_config(const LayerKind& layer, bool aligned,
                                         const Architecture& architecture);

struct DecodeTiling {
  DecodeConfig config;
  SplitPlanner planner;
  int blocks = 0;
  float prefill_cost = 0;
  PartialStore partials;  ///< Without its counters.
  bool has_many_tasks = false;

  /// For the segments of `call` that have up to `max_tokens` query rows.
  DecodeTiling(const Call& call, const DecodeConfig& kernel, int max_tokens, int multiprocessors,
               Arena& arena);

  [[nodiscard]] bool may_split() const { return partials.own_rows > 0; }

  /// A number that differs between any two tilings that would list other pieces. It is not 0.
  [[nodiscard]] std::uint64_t signature() const;

 private:
  void choose_unit(const Call& call);
  [[nodiscard]] Offset tasks_of(const Call& call) const;
  void lay_out_partials(const Call& call, Arena& arena);
};

/// The most query rows that one sequence is likely to have.
[[nodiscard]] int likely_longest_query(const Call& call);

}  // namespace onepass::cuda
