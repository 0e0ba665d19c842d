// Estimates the prefill kernel's time for a call, without reading a length.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/visibility.hpp"
#include "cuda/kernels/architectures.cuh"
#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {

/// The mean length of a sequence, as far as the host knows it.
[[nodiscard]] int typical_tokens(const Batch& batch, const Sequences& sequences);

/// How each tile's keys are split, if its sequence has at least `min_keys`.
struct KeySplit {
  int parts = 1;
  int min_keys = 0;
};

class Workload {
 public:
  /// A tile has `heads` heads.
  Workload(const Batch& batch, const Visibility& mask, int heads, const Architecture& architecture,
           int multiprocessors);

  /// The last items cost more than twice the first, as under a causal mask.
  [[nodiscard]] bool skewed() const { return skewed_; }

  /// In units of one slab times one key.
  [[nodiscard]] double time_with(const ForwardConfig& config) const {
    return time_for(keys_, config, /*parts=*/1);
  }

  [[nodiscard]] KeySplit best_split(const ForwardConfig& config, int most_parts) const;

 private:
  [[nodiscard]] double tiles(const ForwardConfig& config) const;
  [[nodiscard]] double slowdown(const ForwardConfig& config) const;
  [[nodiscard]] double time_for(int keys, const ForwardConfig& config, int parts) const;

  int multiprocessors_;
  bool is_hopper_;
  bool packed_;
  int keys_ = 0;  ///< That a typical query sees.
  int most_keys_ = 0;
  bool skewed_ = false;
  int slabs_in_column_ = 0;
  double columns_ = 0;
};

}  // namespace onepass::cuda
