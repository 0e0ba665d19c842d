// The forward kernel's one argument. The host includes this file too.
#pragma once

#include "core/portable/planner.hpp"
#include "core/portable/views.hpp"

namespace onepass::cuda {

/// The copy engine's opaque description of a tensor. See `encode_tensor_map`.
struct alignas(64) TensorMap {
  unsigned char bytes[128];
};

/// The softmax takes scores in whichever unit costs no extra multiplication.
struct ScoreParams {
  float tanh_scale = 0;  ///< Under a softcap: from q · k to the argument of tanh.
  float bias_scale = 0;  ///< Under ALiBi: from q · k, or its tanh, to nats.
  float to_nats = 0;     ///< From the softmax's unit. It is positive.
  float to_bits = 0;     ///< `to_nats / ln 2`.
  PerHeadView alibi_slopes;
  PerHeadView sinks;
};

struct ForwardParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  HeadsView out;
  HeadsView lse;
  Planner planner;
  ScoreParams scores;
  int most_items = 0;  ///< `planner.most_items()`.
  /// Zero before and after the kernel. Null if no block can get a second item.
  unsigned* ticket_counter = nullptr;
};

}  // namespace onepass::cuda
