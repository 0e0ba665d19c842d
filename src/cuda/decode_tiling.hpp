// How the kernels that split keys cut up a call, and the workspace that their pieces need.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/call.hpp"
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
  PartialStore partials;  ///< Without its pointers.

  /// For the segments of `call` that have up to `max_tokens` query rows.
  DecodeTiling(const Call& call, const DecodeConfig& kernel, int max_tokens, int multiprocessors);

  [[nodiscard]] std::size_t workspace_bytes() const {
    return sizeof(float) * record_floats(config.value_dim) * records_;
  }

  /// A number that differs between any two tilings that would list other pieces. It is not 0.
  [[nodiscard]] std::uint64_t signature() const;

 private:
  void choose_unit(const Call& call);
  void lay_out_partials(const Call& call);

  int records_ = 0;
};

/// The most query rows that one sequence is likely to have.
[[nodiscard]] int likely_longest_query(const Call& call);

}  // namespace onepass::cuda
