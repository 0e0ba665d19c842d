#include "cuda/backend.hpp"

#include <algorithm>
#include <exception>
#include <string>

#include "core/errors.hpp"
#include "core/os.hpp"
#include "cuda/backward.hpp"
#include "cuda/cache.hpp"
#include "cuda/disk_cache.hpp"
#include "cuda/dtypes.hpp"
#include "cuda/forward.hpp"
#include "cuda/gpu.hpp"
#include "cuda/mask_tiles.hpp"
#include "cuda/nvrtc.hpp"

namespace onepass::cuda {
namespace {

void add_gpus(BackendInfo& info) {
  const int count = gpu_count();
  for (int index = 0; index < count; ++index) info.devices.push_back(describe_gpu(index));

  const auto usable = [](const DeviceInfo& gpu) { return gpu.unavailable.empty(); };
  if (std::ranges::none_of(info.devices, usable)) {
    info.unavailable = count == 0 ? "the CUDA driver sees no GPU" : info.devices[0].unavailable;
  }
}

void add_compiler(BackendInfo& info) {
  if (!may_compile()) {
    info.details.emplace_back("nvrtc", "not used, as ONEPASS_NO_COMPILE is set");
    return;
  }
  const Nvrtc& compiler = nvrtc();
  info.details.emplace_back("nvrtc",
                            concat(compiler.version.text(), " (", compiler.path.string(), ")"));
}

/// Ignores failures, which a destructor cannot report. They mean that the context is lost anyway.
void free_memory(CUcontext context, CUdeviceptr memory) {
  if (driver().cuCtxPushCurrent(context) != CUDA_SUCCESS) return;
  driver().cuMemFree(memory);
  driver().cuCtxPopCurrent(&context);
}

class CudaBackend final : public Backend {
 public:
  [[nodiscard]] BackendInfo info() const override {
    BackendInfo info{.name = "cuda", .dtypes = {kDTypes.begin(), kDTypes.end()}};
    if (const auto version = driver_version()) info.details.emplace_back("driver", version->text());
    for (const auto add_part : {add_gpus, add_compiler}) {
      try {
        add_part(info);
      } catch (const std::exception& error) {
        if (info.unavailable.empty()) info.unavailable = error.what();
      }
    }
    if (const auto other = os::environment("ONEPASS_IMITATE")) {
      info.details.emplace_back("imitates", *other);
    }
    const std::string cache = DiskCache::from_environment().folder();
    info.details.emplace_back("cache", cache.empty() ? "none; set ONEPASS_CACHE_DIR" : cache);
    return info;
  }

  [[nodiscard]] std::size_t workspace_bytes(const Call& call) const override {
    require_supported(call.dtype);
    return forward_workspace_bytes(Gpu::at(call.device.index), call);
  }

  void forward(const Call& call, const Execution& execution) const override {
    require_supported(call.dtype);
    Gpu& gpu = Gpu::at(call.device.index);
    const Gpu::Scope scope(gpu);
    cuda::forward(gpu, call, execution);
  }

  void make_plan(const Call& call, const Execution& execution) const override {
    require_supported(call.dtype);
    Gpu& gpu = Gpu::at(call.device.index);
    const Gpu::Scope scope(gpu);
    cuda::make_plan(gpu, call, execution);
  }

  void make_mask_tiles(const Call& call, const Execution& execution) const override {
    Gpu& gpu = Gpu::at(call.device.index);
    const Gpu::Scope scope(gpu);
    cuda::make_mask_tiles(gpu, call, nullptr, static_cast<CUstream>(execution.stream));
  }

  void write_cache(int device, const CacheWrite& write, const Execution& execution) const override {
    Gpu& gpu = Gpu::at(device);
    const Gpu::Scope scope(gpu);
    cuda::write_cache(gpu, write, static_cast<CUstream>(execution.stream));
  }

  void merge(int device, const Merge& merge, const Execution& execution) const override {
    Gpu& gpu = Gpu::at(device);
    const Gpu::Scope scope(gpu);
    cuda::merge(gpu, merge, static_cast<CUstream>(execution.stream));
  }

  [[nodiscard]] std::shared_ptr<std::byte> allocate(int device, std::size_t bytes) const override {
    const Gpu::Scope scope(Gpu::at(device));
    CUdeviceptr memory = 0;
    // The driver refuses to allocate nothing.
    check(driver().cuMemAlloc(&memory, std::max<std::size_t>(bytes, 1)), "allocating memory");
    CUcontext context = nullptr;
    check(driver().cuCtxGetCurrent(&context), "reading the current context");
    return {reinterpret_cast<std::byte*>(memory),
            [context, memory](std::byte*) { free_memory(context, memory); }};
  }

  void copy(int device, void* to, const void* from, std::size_t bytes,
            Direction /*direction*/) const override {
    if (bytes == 0) return;
    const Gpu::Scope scope(Gpu::at(device));
    check(driver().cuMemcpy(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from),
                            bytes),
          "copying memory");
  }

  [[nodiscard]] std::size_t backward_workspace_bytes(const BackwardCall& call) const override {
    require_supported(call.forward.dtype);
    return cuda::backward_workspace_bytes(Gpu::at(call.forward.device.index), call);
  }

  void backward(const BackwardCall& call, const Execution& execution) const override {
    require_supported(call.forward.dtype);
    Gpu& gpu = Gpu::at(call.forward.device.index);
    const Gpu::Scope scope(gpu);
    cuda::backward(gpu, call, execution);
  }
};

}  // namespace

const Backend& backend() {
  static const Backend* const kBackend = new CudaBackend;
  return *kBackend;
}

}  // namespace onepass::cuda
