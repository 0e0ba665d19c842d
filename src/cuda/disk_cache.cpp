#include "cuda/disk_cache.hpp"

#include <cstdint>
#include <cstring>
#include <string_view>

#include "core/errors.hpp"
#include "core/os.hpp"
#include "cuda/driver.hpp"

namespace onepass::cuda {
namespace {

/// An entry is this header, the whole key, the cubin, and the checksum of all three.
struct EntryHeader {
  std::uint32_t format = 1;
  std::int32_t compiler_major = 0;
  std::uint64_t key_bytes = 0;
};
using Checksum = std::uint64_t;

constexpr std::size_t kMaxEntryBytes = std::size_t{64} << 20;

/// 64-bit FNV-1a. It guards against accidents; the files' ownership guards against people.
Checksum checksum(std::string_view bytes) {
  Checksum hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

template <typename Value>
void append(std::string& bytes, const Value& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <typename Value>
Value read_at(std::string_view bytes, std::size_t offset) {
  Value value{};
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

std::string encode(const std::string& key, const CompiledKernel& kernel) {
  std::string entry;
  append(entry, EntryHeader{.compiler_major = kernel.compiler_major, .key_bytes = key.size()});
  entry += key;
  entry += kernel.cubin;
  append(entry, checksum(entry));
  return entry;
}

std::optional<CompiledKernel> decode(std::string_view entry, const std::string& key) {
  if (entry.size() < sizeof(EntryHeader) + sizeof(Checksum)) return std::nullopt;
  const std::string_view checked = entry.substr(0, entry.size() - sizeof(Checksum));
  if (read_at<Checksum>(entry, checked.size()) != checksum(checked)) return std::nullopt;

  const auto header = read_at<EntryHeader>(checked, 0);
  const std::string_view body = checked.substr(sizeof header);
  if (header.format != EntryHeader{}.format || body.substr(0, header.key_bytes) != key) {
    return std::nullopt;
  }
  return CompiledKernel{.cubin = std::string(body.substr(key.size())),
                        .compiler_major = header.compiler_major};
}

}  // namespace

DiskCache DiskCache::from_environment() {
  if (const auto folder = os::environment("ONEPASS_CACHE_DIR")) return DiskCache(*folder);
  if (const auto folder = os::user_cache_folder()) return DiskCache(*folder / "onepass");
  return DiskCache({});
}

std::optional<CompiledKernel> DiskCache::find(const KernelSource& source) const {
  if (folder_.empty()) return std::nullopt;
  const std::string key = compilation_key(source);
  const auto entry = os::read_trusted_file(path_of(key), kMaxEntryBytes);
  if (!entry) return std::nullopt;
  auto kernel = decode(*entry, key);
  if (kernel && !driver_loads_cubins_of(kernel->compiler_major)) return std::nullopt;
  return kernel;
}

std::error_code DiskCache::store(const KernelSource& source, const CompiledKernel& kernel) const {
  if (folder_.empty()) return std::make_error_code(std::errc::no_such_file_or_directory);
  if (const std::error_code error = os::create_private_folder(folder_)) return error;
  const std::string key = compilation_key(source);
  return os::replace_file(path_of(key), encode(key, kernel));
}

std::filesystem::path DiskCache::path_of(const std::string& key) const {
  return folder_ / concat(std::hex, checksum(key), ".kernel");
}

}  // namespace onepass::cuda
