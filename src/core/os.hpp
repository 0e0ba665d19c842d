// The few calls that differ between operating systems.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

namespace onepass::os {

/// An environment variable's value, or nothing if it is unset or empty.
std::optional<std::filesystem::path> environment_path(const char* name);

inline std::optional<std::string> environment(const char* name) {
  if (const auto value = environment_path(name)) return value->string();
  return std::nullopt;
}

struct ThreadMemory {
  std::shared_ptr<void> data;
  std::size_t bytes = 0;
};

/// What the calling thread keeps between calls. It is released when the thread ends.
ThreadMemory& thread_memory();

/// A shared library. It stays loaded until the process ends.
class Library {
 public:
  /// `name` is a path, or a file name for the loader to look for. A failure's reason goes to `why`.
  static std::optional<Library> open(const std::filesystem::path& name, std::string* why = nullptr);

  /// The library of this file name, if the process has loaded it already.
  static std::optional<Library> find_loaded(const std::filesystem::path& name);

  /// Null if the library has no such function.
  template <typename FunctionPointer>
  [[nodiscard]] FunctionPointer function(const char* name) const {
    return reinterpret_cast<FunctionPointer>(symbol(name));
  }

  [[nodiscard]] std::filesystem::path path() const;

 private:
  explicit Library(void* handle) : handle_(handle) {}

  [[nodiscard]] void* symbol(const char* name) const;

  void* handle_;
};

/// Where this user's programs keep their caches, if the environment says.
std::optional<std::filesystem::path> user_cache_folder();

/// Creates the folder, with its parents, for this user alone. One that exists is left as it is.
/// On Windows it inherits its parent's permissions, which are private in the user's cache folder.
std::error_code create_private_folder(const std::filesystem::path& folder);

/// The contents of a regular file of at most `max_bytes` that only this user, or the administrator,
/// can have written. Nothing for any other path. On Windows the folder's permissions are trusted.
std::optional<std::string> read_trusted_file(const std::filesystem::path& path,
                                             std::size_t max_bytes);

/// Readers see the old file or the whole new one, and writers need no lock.
std::error_code replace_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace onepass::os
