// All that changes the code of forward.comp or decode.comp: the specialization constants, in order.
#pragma once

#include "onepass/dtype.hpp"
#include "vulkan/capabilities.hpp"

namespace onepass::vulkan {

/// What a call holds. Flags are 32 bits wide, as Vulkan's are.
struct Operands {
  int has_extras = 0;
  DType query_dtype = DType::kFloat32;
  DType key_dtype = DType::kFloat32;
  DType value_dtype = DType::kFloat32;
  int bias_dtype = -1;  ///< A `DType`, or -1 if there is no bias.
  int has_dense_rows = 1;
  int has_dense_bias = 1;
  int is_paged = 0;
  int is_latent = 0;
  int has_softcap = 0;
  int has_slopes = 0;
};

/// A block's workers form a grid. They part its rows, the keys of each tile, and the output's dims.
struct Workers {
  int lanes = 0;  ///< Of each.
  int rows = 0;
  int keys = 0;
  int row_parts = 1;
  int key_parts = 1;
  int value_parts = 1;

  [[nodiscard]] int count() const { return row_parts * key_parts * value_parts; }
  [[nodiscard]] int tile_rows() const { return row_parts * rows; }
  [[nodiscard]] int tile_keys() const { return key_parts * keys; }
};

/// A head, padded to a whole number of equal pieces.
struct Pieces {
  int count = 1;
  int dims = 0;

  [[nodiscard]] int total() const { return count * dims; }
};

struct Tiling {
  int threads = 0;
  int subgroup_size = 0;
  Workers workers;
  Pieces key_panels;
  Pieces value_panels;
  int query_slab_dims = 0;  ///< q enters, and the output leaves, this many dims at a time.
  int output_slab_dims = 0;
  DType panel_dtype = DType::kFloat32;
  // Shared memory, in words of 16 bytes.
  int panel_words = 0;
  int stage_words = 0;
  int resident_words = 0;   ///< Of queries that are too wide for registers.
  MatrixShape matrix;       ///< All 0 for plain arithmetic.
  int row_run = 0;          ///< As in `Capabilities`.
  int is_interleaved = 0;   ///< A subgroup's workers have alternate lanes.
  int unrolled_rounds = 1;  ///< Of plain arithmetic.
  /// A panel goes to shared memory while the one before is multiplied. That takes one set of
  /// registers, not two, but gives the loads half as long.
  int stashes_ahead = 0;

  /// It is for decode.comp, where a panel is a chunk in each lane of a worker, and is not staged.
  [[nodiscard]] bool streams() const { return panel_words == 0; }
};

struct Config {
  Operands operands;
  Tiling tiling;
};

}  // namespace onepass::vulkan
