// The GPUs that have kernels, and what a kernel must know of each. The host includes this file too.
#pragma once

#include "core/portable/range.hpp"

namespace onepass::cuda {

struct Architecture {
  const char* name = nullptr;  ///< As NVRTC takes it.
  int capability = 0;          ///< 86 for compute capability 8.6.
  int shared_kibibytes = 0;    ///< Of a multiprocessor.

  /// Only Hopper has `wgmma`. All others take the kernels in sm80/.
  [[nodiscard]] constexpr bool is_hopper() const { return capability == 90; }

  /// A kernel may start while the one before it in the stream drains.
  [[nodiscard]] constexpr bool starts_early() const { return capability >= 90; }

  /// The shared memory that each of so many blocks on one multiprocessor may have.
  [[nodiscard]] constexpr int shared_bytes(int blocks = 1) const {
    constexpr int kKeptByDriver = 1;
    return (shared_kibibytes / blocks - kKeptByDriver) * 1024;
  }
};

constexpr Architecture kArchitectures[] = {
    {"sm_80", 80, 164},   {"sm_86", 86, 100},   {"sm_87", 87, 164},   {"sm_89", 89, 100},
    {"sm_90a", 90, 228},  {"sm_100", 100, 228}, {"sm_103", 103, 228}, {"sm_110", 110, 228},
    {"sm_120", 120, 100}, {"sm_121", 121, 100}};

/// It has no name if there are no kernels for it.
constexpr Architecture architecture_of(int capability) {
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.capability == capability) return architecture;
  }
  return {};
}

}  // namespace onepass::cuda
