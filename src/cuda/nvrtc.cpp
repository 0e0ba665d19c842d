#include "cuda/nvrtc.hpp"

#include <mutex>
#include <string>
#include <vector>

#include "core/errors.hpp"
#include "core/os.hpp"
#include "cuda/driver.hpp"
#include "onepass/system.hpp"

namespace onepass::cuda {
namespace {

constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = 13;

using Folders = std::vector<std::filesystem::path>;

struct AddedFolders {
  std::mutex mutex;
  Folders folders;
};

AddedFolders& added_folders() {
  static auto* const kAdded = new AddedFolders;
  return *kAdded;
}

/// In the order of preference.
Folders search_folders() {
  Folders folders;
  const std::scoped_lock lock(added_folders().mutex);
  for (const std::filesystem::path& added : added_folders().folders) {
    folders.insert(folders.end(),
                   {added / "nvidia/cu13/lib", added / "nvidia/cuda_nvrtc/lib", added});
  }
  if (const auto toolkit = os::environment("CUDA_HOME")) {
    folders.insert(folders.end(), {*toolkit + "/lib64", *toolkit + "/lib"});
  }
  folders.emplace_back("/usr/local/cuda/lib64");
  folders.emplace_back();  // A bare file name, which the loader looks for on its own path.
  return folders;
}

os::Library find_library() {
  const int newest = driver_loads_cubins_of(kNewestMajor) ? kNewestMajor : kOldestMajor;
  std::vector<std::string> names;
  for (int major = newest; major >= kOldestMajor; --major) {
    names.push_back(concat("libnvrtc.so.", major));
  }

  for (const std::string& name : names) {
    if (const auto library = os::Library::find_loaded(name)) return *library;
  }
  for (const std::filesystem::path& folder : search_folders()) {
    for (const std::string& name : names) {
      if (const auto library = os::Library::open(folder / name)) return *library;
    }
  }
  fail(ErrorCode::kUnavailable, "NVRTC, which compiles the CUDA kernels, was not found (",
       names.front(), "); run pip install 'onepass[cu", newest, "]', or set CUDA_HOME to a CUDA ",
       newest, " toolkit");
}

os::Library open_library() {
  const auto named = os::environment("ONEPASS_NVRTC");
  if (!named) return find_library();

  std::string why;
  if (const auto library = os::Library::open(*named, &why)) return *library;
  fail(ErrorCode::kUnavailable, "ONEPASS_NVRTC names a library that does not load (", why,
       "); correct it, or unset it and run pip install 'onepass[cu13]'");
}

template <typename FunctionPointer>
void resolve(const os::Library& library, const char* name, FunctionPointer& function) {
  function = library.function<FunctionPointer>(name);
  if (function == nullptr) {
    fail(ErrorCode::kUnavailable, library.path().string(), " is not NVRTC, as it lacks ", name);
  }
}

Nvrtc open_nvrtc() {
  const os::Library library = open_library();
  Nvrtc api{.path = library.path()};
#define ONEPASS_RESOLVE(name) resolve(library, #name, api.name);
  ONEPASS_NVRTC_FUNCTIONS(ONEPASS_RESOLVE)
#undef ONEPASS_RESOLVE

  api.nvrtcVersion(&api.version.major, &api.version.minor);
  if (api.version.major < kOldestMajor || !driver_loads_cubins_of(api.version.major)) {
    fail(ErrorCode::kUnavailable, api.path.string(), " is NVRTC ", api.version.text(),
         ", but its major version must be at least ", kOldestMajor, " and at most the driver's");
  }

  // NVRTC asks the loader for its built-ins by bare name. That finds the copy beside it only if
  // that is loaded already, since NVRTC 12's wheel sets no search path.
  os::Library::open(api.path.parent_path() / ("libnvrtc-builtins.so." + api.version.text()));
  return api;
}

}  // namespace

const Nvrtc& nvrtc() {
  static const Nvrtc* const kNvrtc = new Nvrtc(open_nvrtc());
  return *kNvrtc;
}

}  // namespace onepass::cuda

void onepass::add_library_folder(const std::string& path) {
  auto& [mutex, folders] = cuda::added_folders();
  const std::scoped_lock lock(mutex);
  folders.emplace_back(path);
}
