// All that the choice of a shader needs to know of a device.
#pragma once

#include <optional>

namespace onepass::vulkan {

/// An m x k matrix times a k x n one, summed in float32.
struct MatrixShape {
  int m = 0;
  int n = 0;
  int k = 0;
};

struct Capabilities {
  int subgroup_size = 32;
  int shared_bytes = 32 << 10;
  int max_threads = 256;
  int compute_units = 16;  ///< A guess, unless the driver is NVIDIA's or AMD's.
  std::optional<MatrixShape> float16_matrices;
  std::optional<MatrixShape> bfloat16_matrices;
  /// How many keys matrices can multiply at once without spills. Plain arithmetic takes half.
  int worker_keys = 64;
  /// Each element of a matrix operand is held by two lanes, as on RDNA3.
  bool doubles_operands = false;
  /// A guess, which the shader checks: a lane holds the same elements of sums as of left operands,
  /// and each run of this many lies in one row. 0 where that is not worth trying.
  int row_run = 0;
  /// The compiler fits twice the usual outputs in a lane's registers.
  bool holds_wide_outputs = false;
  /// What one submission may hold. The slowest GPU of its kind needs about a third of a second.
  double submission_flops = 0x1p35;
};

}  // namespace onepass::vulkan
