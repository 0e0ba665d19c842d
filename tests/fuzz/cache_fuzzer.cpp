// Stores an entry in a temporary cache, damages its file, and reads it back. CUDA's kernels and
// Vulkan's pipelines are both read by `CacheFolder`, and no damaged byte may reach their drivers.
#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iterator>
#include <optional>
#include <random>
#include <string>

#include "choices.hpp"
#include "core/cache_folder.hpp"
#include "core/errors.hpp"
#include "cuda/compiler.hpp"
#include "cuda/disk_cache.hpp"

namespace onepass::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr int kChecksumDigits = 16;

struct TemporaryFolder {
  fs::path path = fs::temp_directory_path() / concat("onepass-fuzz-", std::random_device{}());

  ~TemporaryFolder() { fs::remove_all(path); }
};

void damage(std::string& bytes, Choices& choices) {
  const std::size_t distance = std::min<std::size_t>(choices.byte(), bytes.size());
  const std::size_t place = choices.one_in(2) ? bytes.size() - distance : distance;
  switch (choices.below(4)) {
    case 0:
      if (place < bytes.size()) bytes[place] = static_cast<char>(choices.byte());
      return;
    case 1:
      return bytes.resize(place);
    case 2:
      bytes.erase(place, choices.byte());
      return;
    default:
      bytes.insert(place, choices.text());
  }
}

/// As another version of the library might have written it.
void give_right_checksum(std::string& bytes) {
  bytes.resize(bytes.size() - std::min<std::size_t>(bytes.size(), kChecksumDigits));
  bytes += concat(std::hex, std::setfill('0'), std::setw(kChecksumDigits), checksum(bytes));
}

void read_damaged_entry(const fs::path& path, Choices& choices) {
  const cuda::KernelSource source{.text = choices.text()};
  const std::string key = cuda::compilation_key(source);
  const std::string contents = choices.text();
  const CacheFolder folder(path);
  expect(!folder.store(key, contents), "an entry is stored");

  const fs::path file = *fs::directory_iterator(path);
  std::ifstream stored(file, std::ios::binary);
  const std::string intact(std::istreambuf_iterator<char>(stored), {});
  std::string bytes = intact;
  for (int count = choices.below(5); count > 0; --count) damage(bytes, choices);
  const bool is_sealed = choices.one_in(2);
  if (is_sealed) give_right_checksum(bytes);
  std::ofstream(file, std::ios::binary) << bytes;

  const std::optional<std::string> found = folder.find(key);
  expect(bytes != intact || found == contents, "an intact entry is found");
  expect(bytes == intact || is_sealed || !found, "a damaged entry is not found");
  expect(!found || bytes.find(key + *found) != std::string::npos, "an entry is that of its key");
  const auto kernel = cuda::DiskCache(path).find(source);
  expect(!kernel || (found && found->substr(1) == kernel->cubin), "a kernel is a whole entry");

  expect(!folder.store(key, contents) && folder.find(key) == contents, "a store mends the entry");
  fs::remove(file);
}

}  // namespace
}  // namespace onepass::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  static const onepass::fuzz::TemporaryFolder folder;
  onepass::fuzz::Choices choices({bytes, size});
  onepass::fuzz::read_damaged_entry(folder.path, choices);
  return 0;
}
