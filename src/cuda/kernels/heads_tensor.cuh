// A tensor with its shape. The host includes this file too.
#pragma once

#include "core/portable/views.hpp"

namespace onepass::cuda {

constexpr int kElementBytes = 2;

struct HeadsTensor {
  HeadsView view;
  int entries = 0;
  int tokens = 0;
  int heads = 0;
  int dim = 0;
  int element_bytes = kElementBytes;  ///< 1 or 2.

  [[nodiscard]] constexpr Offset elements() const { return Offset{entries} * tokens * heads * dim; }
};

/// The argument of the kernel that copies between two layouts.
struct CopyParams {
  HeadsTensor to;  ///< Columns that `from` lacks become zeros.
  HeadsTensor from;
};

constexpr int kCopyThreads = 256;

}  // namespace onepass::cuda
