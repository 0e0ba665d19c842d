// What happens to q · k before the softmax.
#pragma once

#include "core/portable/views.hpp"

namespace onepass {

struct ScoreOptions {
  float scale = 1;
  float softcap = 0;  ///< 0: no cap.
  PerHeadView alibi_slopes;
  PerHeadView sinks;
};

/// One of the descales below, which are float32, or 1 if it was not given.
constexpr float descale_at(const PerHeadView& descales, int sequence, int kv_head) {
  return descales ? descales.float32_at(sequence, kv_head) : 1;
}

/// What takes narrow tensors to their real values. Each part is optional.
struct Scales {
  /// For each sequence and KV head.
  PerHeadView q_descale;
  PerHeadView k_descale;
  PerHeadView v_descale;
  /// float32, for each row of K and V.
  HeadsView k_scale;
  HeadsView v_scale;
};

}  // namespace onepass
