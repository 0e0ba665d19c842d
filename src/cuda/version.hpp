// The version of a CUDA driver or of NVRTC.
#pragma once

#include <string>

namespace onepass::cuda {

struct CudaVersion {
  int major = 0;
  int minor = 0;

  [[nodiscard]] bool at_least(CudaVersion other) const {
    return major != other.major ? major > other.major : minor >= other.minor;
  }

  [[nodiscard]] std::string text() const {
    return std::to_string(major) + "." + std::to_string(minor);
  }
};

}  // namespace onepass::cuda
