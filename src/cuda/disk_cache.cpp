// An entry holds a byte, which is the compiler's major version, and then the cubin.
#include "cuda/disk_cache.hpp"

#include "cuda/driver.hpp"

namespace onepass::cuda {

std::optional<CompiledKernel> DiskCache::find(const KernelSource& source) const {
  const std::string entry = folder_.find(compilation_key(source)).value_or("");
  if (entry.empty()) return std::nullopt;
  const int compiler_major = static_cast<unsigned char>(entry.front());
  if (!driver_loads_cubins_of(compiler_major)) return std::nullopt;
  return CompiledKernel{.cubin = entry.substr(1), .compiler_major = compiler_major};
}

std::error_code DiskCache::store(const KernelSource& source, const CompiledKernel& kernel) const {
  return folder_.store(compilation_key(source),
                       static_cast<char>(kernel.compiler_major) + kernel.cubin);
}

}  // namespace onepass::cuda
