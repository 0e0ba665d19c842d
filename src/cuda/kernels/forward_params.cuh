// The forward kernel's one argument. The host includes this file too.
#pragma once

#include "core/portable/planner.hpp"
#include "core/portable/score_options.hpp"
#include "core/portable/views.hpp"
#include "cuda/kernels/byte_scales.cuh"
#include "cuda/kernels/forward_config.cuh"
#include "cuda/kernels/variant_params.cuh"

namespace onepass::cuda {

/// The copy engine's opaque description of a tensor. See `encode_tensor_map`.
struct alignas(64) TensorMap {
  unsigned char bytes[128];
};

/// The softmax takes scores in whichever unit costs no extra multiplication.
struct ScoreParams {
  float tanh_scale = 0;  ///< Under a softcap: from q · k to the argument of tanh.
  float bias_scale = 0;  ///< Where something is added: from q · k, or its tanh, to nats.
  float to_nats = 0;     ///< From the softmax's unit. It is positive.
  float to_bits = 0;     ///< `to_nats / ln 2`.
  float from_bits = 0;   ///< Its inverse.
  PerHeadView alibi_slopes;
  PerHeadView sinks;
};

/// K or V, for the loaders that follow pages.
struct CacheRows {
  HeadsView bytes;  ///< Its strides count bytes.
  int row_bytes = 0;
  int element_shift = 0;     ///< 1 for elements of two bytes, or 0.
  bool is_in_words = false;  ///< Each row is a run of aligned words of four bytes.
};

struct CacheSource {
  TensorMap map;  ///< Of boxes of `kPageGroupRows` rows, if `has_map`.
  CacheRows rows;
  bool has_map = false;
};

/// What the pass for dQ needs besides. It writes to `out`, and reads `lse`.
struct DqParams {
  TensorMap dout;
  HeadsView deltas;
  int columns = 0;
};

/// Where the items of split keys leave their results. A row's parts are neighbours.
struct PartStore {
  HeadsView outs;  ///< Normalised, and in out's type.
  HeadsView statistics;
};

constexpr int kMergeThreads = 256;

struct ForwardParams {
  TensorMap q;
  CacheRows query_rows;  ///< In place of `q`, where there is no copy engine.
  /// Unless the kernel gathers, only the maps are used, and their boxes are whole blocks.
  CacheSource k;
  CacheSource v;
  HeadsView out;
  HeadsView lse;
  PartStore parts;
  Planner planner;
  ScoreParams scores;
  int most_items = 0;  ///< `planner.most_items()`.
  /// Zero before and after the kernel. Null if no block can get a second item.
  unsigned* ticket_counter = nullptr;
  /// The kernel before this one is of the same call, and has other outputs. This one then need not
  /// wait for it, but its blocks start only as multiprocessors fall free.
  bool runs_beside = false;
  Scales descales;  ///< Of float8 tensors.
  QuantizedBlocks quantized;
  VariantParams variant;
  TensorMap bias;  ///< If it comes in tiles.
  DqParams dq_pass;

  /// Whether the copy engine is of little use, since few groups of rows lie in one page.
  [[nodiscard]] constexpr bool has_small_pages() const {
    return planner.batch.pages && planner.batch.pages.size < kPageGroupRows;
  }

  [[nodiscard]] constexpr bool draws_first_ticket() const { return runs_beside; }
};

}  // namespace onepass::cuda
