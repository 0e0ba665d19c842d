#include "core/os.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>

namespace onepass::os {
namespace {

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

std::error_code last_error() { return {errno, std::generic_category()}; }

bool only_we_can_write(const struct stat& status) {
  const bool ours = status.st_uid == geteuid() || status.st_uid == 0;
  return ours && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

}  // namespace

std::optional<std::filesystem::path> environment_path(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

ThreadMemory& thread_memory() {
  thread_local ThreadMemory memory;
  return memory;
}

std::optional<Library> Library::open(const std::filesystem::path& name, std::string* why) {
  if (void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) return Library(handle);
  if (why != nullptr) *why = dlerror();
  return std::nullopt;
}

std::optional<Library> Library::find_loaded(const std::filesystem::path& name) {
  if (void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)) return Library(handle);
  return std::nullopt;
}

void* Library::symbol(const char* name) const { return dlsym(handle_, name); }

std::filesystem::path Library::path() const {
  link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

std::optional<std::filesystem::path> user_cache_folder() {
  if (auto folder = environment_path("XDG_CACHE_HOME")) return folder;
  if (const auto home = environment_path("HOME")) return *home / ".cache";
  return std::nullopt;
}

std::error_code create_private_folder(const std::filesystem::path& folder) {
  std::filesystem::path so_far;
  for (const std::filesystem::path& part : folder) {
    so_far /= part;
    if (mkdir(so_far.c_str(), S_IRWXU) != 0 && errno != EEXIST) return last_error();
  }
  return {};
}

std::optional<std::string> read_trusted_file(const std::filesystem::path& path,
                                             std::size_t max_bytes) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return std::nullopt;
  const File file(fdopen(descriptor, "rb"));

  struct stat status{};
  if (!file || fstat(descriptor, &status) != 0) return std::nullopt;
  const auto bytes = static_cast<std::size_t>(status.st_size);
  if (!S_ISREG(status.st_mode) || !only_we_can_write(status) || bytes > max_bytes) {
    return std::nullopt;
  }

  std::string contents(bytes, '\0');
  if (std::fread(contents.data(), 1, bytes, file.get()) != bytes) return std::nullopt;
  return contents;
}

std::error_code replace_file(const std::filesystem::path& path, std::string_view contents) {
  std::string draft = path.string() + ".XXXXXX";
  const int descriptor = mkostemp(draft.data(), O_CLOEXEC);
  if (descriptor < 0) return last_error();
  // The folder decides who may read, so that an administrator can share one.
  fchmod(descriptor, S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH);

  File file(fdopen(descriptor, "wb"));
  const bool published =
      file && std::fwrite(contents.data(), 1, contents.size(), file.get()) == contents.size() &&
      std::fclose(file.release()) == 0 && std::rename(draft.c_str(), path.c_str()) == 0;
  if (published) return {};

  const std::error_code error = last_error();
  unlink(draft.c_str());
  return error;
}

}  // namespace onepass::os
