// Compiled kernels kept between processes, one file each.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

#include "cuda/compiler.hpp"

namespace onepass::cuda {

/// Nothing that happens to the folder can make this throw or give a wrong kernel. It takes no
/// locks: processes that miss together each compile, and each publishes a whole file.
class DiskCache {
 public:
  /// With an empty `folder` it finds nothing and stores nothing.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// The cache in `ONEPASS_CACHE_DIR`, or else in the user's cache folder.
  static DiskCache from_environment();

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  /// Nothing unless the entry is intact, is for this very source, and suits the driver.
  [[nodiscard]] std::optional<CompiledKernel> find(const KernelSource& source) const;

  [[nodiscard]] std::error_code store(const KernelSource& source,
                                      const CompiledKernel& kernel) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(const std::string& key) const;

  std::filesystem::path folder_;
};

}  // namespace onepass::cuda
