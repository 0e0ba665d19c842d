// Compiled kernels kept between processes, one file each.
#pragma once

#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>

#include "core/cache_folder.hpp"
#include "cuda/compiler.hpp"

namespace onepass::cuda {

class DiskCache {
 public:
  /// With an empty `folder` it finds nothing and stores nothing.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// The cache in `ONEPASS_CACHE_DIR`, or else in the user's cache folder.
  static DiskCache from_environment() { return DiskCache(CacheFolder::from_environment().path()); }

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_.path(); }

  /// Nothing unless the entry is intact, is for this very source, and suits the driver.
  [[nodiscard]] std::optional<CompiledKernel> find(const KernelSource& source) const;

  [[nodiscard]] std::error_code store(const KernelSource& source,
                                      const CompiledKernel& kernel) const;

 private:
  CacheFolder folder_;
};

}  // namespace onepass::cuda
