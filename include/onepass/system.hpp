// What this machine can run, and preparing it to.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "onepass/problem.hpp"

namespace onepass {

/// The library's version, such as "0.1.0".
const char* version();

struct DeviceInfo {
  Device device;
  std::string name;
  std::string architecture;  ///< Such as "sm_90a" or "avx512".
  std::string unavailable;   ///< Why attention cannot run on it. Empty if it can.
};

struct BackendInfo {
  std::string name;         ///< "cpu", "cuda" or "vulkan".
  std::string unavailable;  ///< Why none of its devices can run attention. Empty if one can.
  std::vector<DeviceInfo> devices;
  std::vector<DType> dtypes;
  std::vector<std::pair<std::string, std::string>> details;  ///< Library versions and folders.
};

std::vector<BackendInfo> backends();

/// Adds a place to look for NVRTC: a folder that holds the library, or a `site-packages` that holds
/// NVIDIA's wheels. It need not exist. Call this before the first kernel is compiled.
void add_library_folder(const std::string& path);

/// The patterns that have kernels of their own.
enum class MaskKind : int {
  kNone,
  kBoolean,  ///< A `BooleanMask` whose blocks have one key, or `BlocksAndColumns`.
  kBlocks,   ///< Any other `BooleanMask`, or `BlockLists`.
  kDocuments,
  kPrefixLm,
  kTree,
  kIntervals,
};

/// All that decides which CUDA kernels an attention layer uses.
struct LayerKind {
  DType dtype = DType::kBFloat16;
  int head_dim = 128;
  int value_dim = 128;
  bool softcap = false;
  bool alibi = false;
  std::optional<DType> cache_dtype;  ///< If k and v are narrow.
  bool float8_queries = false;
  bool latent = false;  ///< It passes `qv`.
  bool paged = false;
  bool batch_invariant = false;
  bool quantize = false;
  bool backward = false;  ///< Also the backward pass, if such a layer has one.

  MaskKind mask = MaskKind::kNone;
  std::optional<DType> bias_dtype;
  bool bias_is_aligned = true;  ///< Its rows are dense, and start at multiples of 16 bytes.
  bool bias_gradient = false;
  bool dropout = false;
  /// Of their tensors, only the names, types and ranks matter.
  const Function* mask_function = nullptr;
  const Function* score_function = nullptr;
};

struct WarmedKernel {
  std::string name;
  bool was_cached = false;
  double seconds = 0;
  std::string compiler_log;  ///< ptxas's report. Empty if the kernel was cached.
  int total = 0;             ///< How many kernels this `warm` covers.
};

/// Compiles into the disk cache every kernel that these layers can use on `architecture`, such as
/// "sm_90a". It needs NVRTC but no GPU. `on_kernel` is called once for each, one call at a time.
void warm(const std::string& architecture, std::span<const LayerKind> layers,
          const std::function<void(const WarmedKernel&)>& on_kernel = {});

}  // namespace onepass
