// Paths stay wide throughout, since a user's name may not fit in the system's code page.
#include <windows.h>

#include <cstdlib>
#include <fstream>
#include <new>

#include "core/errors.hpp"
#include "core/os.hpp"

namespace onepass::os {

std::optional<std::filesystem::path> environment_path(const char* name) {
  const wchar_t* value = _wgetenv(std::filesystem::path(name).c_str());
  if (value == nullptr || *value == L'\0') return std::nullopt;
  return value;
}

// MinGW frees a `thread_local` before it runs its destructor, so this uses a slot of the system's.
ThreadMemory& thread_memory() {
  static const DWORD kSlot =
      FlsAlloc([](void* memory) { delete static_cast<ThreadMemory*>(memory); });
  if (FlsGetValue(kSlot) == nullptr) {
    auto* memory = new ThreadMemory;
    if (FlsSetValue(kSlot, memory) == FALSE) {
      delete memory;
      throw std::bad_alloc();
    }
  }
  return *static_cast<ThreadMemory*>(FlsGetValue(kSlot));
}

std::optional<Library> Library::open(const std::filesystem::path& name, std::string* why) {
  // The usual search would also take a library from the working folder.
  if (HMODULE module = LoadLibraryExW(name.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)) {
    return Library(module);
  }
  const auto error = static_cast<int>(GetLastError());
  if (why != nullptr) *why = concat(name.string(), ": ", std::system_category().message(error));
  return std::nullopt;
}

std::optional<Library> Library::find_loaded(const std::filesystem::path& name) {
  HMODULE module = nullptr;
  if (GetModuleHandleExW(0, name.c_str(), &module) == FALSE) return std::nullopt;
  return Library(module);
}

void* Library::symbol(const char* name) const {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle_), name));
}

std::filesystem::path Library::path() const {
  std::wstring name(UNICODE_STRING_MAX_CHARS, L'\0');
  name.resize(
      GetModuleFileNameW(static_cast<HMODULE>(handle_), name.data(), UNICODE_STRING_MAX_CHARS));
  return name;
}

std::optional<std::filesystem::path> user_cache_folder() {
  return environment_path("LOCALAPPDATA");
}

std::error_code create_private_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  return error;
}

std::optional<std::string> read_trusted_file(const std::filesystem::path& path,
                                             std::size_t max_bytes) {
  std::error_code error;
  const std::size_t bytes = std::filesystem::file_size(path, error);
  if (error || bytes > max_bytes) return std::nullopt;

  std::string contents(bytes, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(contents.data(), std::ssize(contents))) return std::nullopt;
  return contents;
}

std::error_code replace_file(const std::filesystem::path& path, std::string_view contents) {
  // No two running threads of the system have the same number.
  std::filesystem::path draft = path;
  draft += concat('.', GetCurrentThreadId());
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();

  std::error_code error = std::make_error_code(std::errc::io_error);
  if (file) std::filesystem::rename(draft, path, error);
  if (error) DeleteFileW(draft.c_str());
  return error;
}

}  // namespace onepass::os
