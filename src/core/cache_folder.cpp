// An entry is its heading, the contents, and the checksum of both.
#include "core/cache_folder.hpp"

#include <iomanip>

#include "core/errors.hpp"
#include "core/os.hpp"

namespace onepass {
namespace {

constexpr std::size_t kMaxEntryBytes = std::size_t{64} << 20;
constexpr int kChecksumDigits = 16;

std::string checksum_text(std::string_view bytes) {
  return concat(std::hex, std::setfill('0'), std::setw(kChecksumDigits), checksum(bytes));
}

std::string heading_of(const std::string& key) { return concat(key.size(), '\n', key); }

}  // namespace

std::uint64_t checksum(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

CacheFolder CacheFolder::from_environment() {
  if (const auto folder = os::environment_path("ONEPASS_CACHE_DIR")) return CacheFolder(*folder);
  if (const auto folder = os::user_cache_folder()) return CacheFolder(*folder / "onepass");
  return CacheFolder({});
}

std::optional<std::string> CacheFolder::find(const std::string& key) const {
  if (path_.empty()) return std::nullopt;
  const auto entry = os::read_trusted_file(path_of(key), kMaxEntryBytes);
  if (!entry || entry->size() < kChecksumDigits) return std::nullopt;
  const std::string_view checked(entry->data(), entry->size() - kChecksumDigits);
  const std::string heading = heading_of(key);
  if (!entry->ends_with(checksum_text(checked)) || !checked.starts_with(heading))
    return std::nullopt;
  return std::string(checked.substr(heading.size()));
}

std::error_code CacheFolder::store(const std::string& key, std::string_view contents) const {
  if (path_.empty()) return std::make_error_code(std::errc::no_such_file_or_directory);
  if (const std::error_code error = os::create_private_folder(path_)) return error;
  const std::string checked = concat(heading_of(key), contents);
  return os::replace_file(path_of(key), checked + checksum_text(checked));
}

std::filesystem::path CacheFolder::path_of(const std::string& key) const {
  return path_ / (checksum_text(key) + ".kernel");
}

}  // namespace onepass
