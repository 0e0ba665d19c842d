// Compiled code kept between processes, one file for each key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace onepass {

/// 64-bit FNV-1a. It guards against accidents; the files' ownership guards against people.
std::uint64_t checksum(std::string_view bytes);

/// Nothing that happens to the folder can make this throw or give wrong contents. It takes no
/// locks: processes that miss together each compile, and each publishes a whole file.
class CacheFolder {
 public:
  /// With an empty `path` it finds nothing and stores nothing.
  explicit CacheFolder(std::filesystem::path path) : path_(std::move(path)) {}

  /// `ONEPASS_CACHE_DIR`, or else a folder in the user's cache folder.
  static CacheFolder from_environment();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Nothing unless the entry is intact, and is for this very key.
  [[nodiscard]] std::optional<std::string> find(const std::string& key) const;

  [[nodiscard]] std::error_code store(const std::string& key, std::string_view contents) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(const std::string& key) const;

  std::filesystem::path path_;
};

}  // namespace onepass
