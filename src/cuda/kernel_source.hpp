// What names one CUDA kernel to the compiler and to the caches.
#pragma once

#include <array>
#include <compare>
#include <string>
#include <string_view>

namespace onepass::cuda {

struct KernelSource {
  std::string name;            ///< For people, such as "prefill bfloat16 128/128, tile 128x128".
  std::string entry;           ///< The name of its `extern "C" __global__` function.
  std::string text;            ///< A configuration, and includes of the embedded headers.
  bool has_user_code = false;  ///< So if it does not compile, that is the caller's fault.

  // Whoever compiles it fills these in.
  std::string architecture = "sm_90a";
  int imitated = 0;  ///< The capability whose code it takes, if that is another GPU's.
};

/// Stands for a source among a GPU's loaded kernels, since writing the text takes too long for a
/// call.
struct KernelKey {
  std::string_view kind;  ///< A literal.
  std::array<int, 24> values{};

  auto operator<=>(const KernelKey&) const = default;
};

}  // namespace onepass::cuda
