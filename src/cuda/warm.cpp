// Filling the disk cache ahead of time.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <mutex>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

#include "core/call.hpp"
#include "core/errors.hpp"
#include "cuda/architecture.hpp"
#include "cuda/backward.hpp"
#include "cuda/cache.hpp"
#include "cuda/disk_cache.hpp"
#include "cuda/dtypes.hpp"
#include "cuda/forward.hpp"
#include "cuda/kernel_source.hpp"
#include "onepass/system.hpp"

namespace onepass::cuda {
namespace {

/// Each compilation takes a few hundred megabytes, and a container may have few of its host's
/// cores.
constexpr unsigned kMaxThreads = 16;

void validate(const LayerKind& layer) {
  require_supported(layer.dtype);
  const DType cache = layer.cache_dtype.value_or(layer.dtype);
  require(cache == layer.dtype || is_narrow(cache), "cache_dtype (", name_of(cache),
          ") must be dtype or a narrow type");
  require(!layer.float8_queries || cache == DType::kFloat8,
          "float8_queries need a float8 cache_dtype");
  for (const auto& [name, size] :
       {std::pair{"head_dim", layer.head_dim}, std::pair{"value_dim", layer.value_dim}}) {
    require(size >= 1 && size <= kMaxHeadDim, name, " (", size, ") must be from 1 to ",
            kMaxHeadDim);
  }
  if (layer.quantize) require_quantizable(layer);
}

std::vector<KernelSource> distinct_kernels(std::span<const LayerKind> layers,
                                           const Architecture& architecture) {
  std::vector<KernelSource> kernels;
  std::unordered_set<std::string> seen;
  const auto add = [&](std::vector<KernelSource> sources) {
    for (KernelSource& source : sources) {
      source.architecture = architecture.name;
      if (seen.insert(compilation_key(source)).second) kernels.push_back(std::move(source));
    }
  };
  add(cache_kernels());
  for (const LayerKind& layer : layers) {
    validate(layer);
    add(forward_kernels(layer, architecture));
    if (layer.backward) add(backward_kernels(layer, architecture));
  }
  return kernels;
}

WarmedKernel warm_kernel(const DiskCache& cache, const KernelSource& source) {
  const auto start = std::chrono::steady_clock::now();
  WarmedKernel warmed{.name = source.name, .was_cached = cache.find(source).has_value()};
  if (!warmed.was_cached) {
    const CompiledKernel compiled = compile(source);
    if (const std::error_code error = cache.store(source, compiled)) {
      fail(ErrorCode::kUnavailable, "cannot write to the kernel cache ", cache.folder(), " (",
           error.message(), "); set ONEPASS_CACHE_DIR to a folder that can be written");
    }
    warmed.compiler_log = compiled.log;
  }
  warmed.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return warmed;
}

/// Runs `task(0)` to `task(count - 1)`. Once one throws, no more start, and the error is passed on.
void in_parallel(std::size_t count, const std::function<void(std::size_t)>& task) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    try {
      for (std::size_t index = next++; index < count; index = next++) task(index);
    } catch (...) {
      next = count;
      throw;
    }
  };
  const unsigned threads = std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads);
  std::vector<std::future<void>> workers(std::min<std::size_t>(count, threads));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
}

}  // namespace
}  // namespace onepass::cuda

void onepass::warm(const std::string& architecture, std::span<const LayerKind> layers,
                   const std::function<void(const WarmedKernel&)>& on_kernel) {
  const std::vector<cuda::KernelSource> kernels =
      cuda::distinct_kernels(layers, cuda::architecture_named(architecture, "architecture"));
  const auto cache = cuda::DiskCache::from_environment();
  if (cache.folder().empty()) {
    fail(ErrorCode::kUnavailable, "there is no kernel cache to fill; set ONEPASS_CACHE_DIR");
  }

  std::mutex reporting;
  cuda::in_parallel(kernels.size(), [&](std::size_t index) {
    WarmedKernel warmed = cuda::warm_kernel(cache, kernels[index]);
    warmed.total = static_cast<int>(kernels.size());
    const std::scoped_lock lock(reporting);
    if (on_kernel) on_kernel(warmed);
  });
}
