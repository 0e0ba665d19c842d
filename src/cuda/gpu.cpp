#include "cuda/gpu.hpp"

#include <array>
#include <tuple>
#include <utility>

#include "core/errors.hpp"
#include "core/os.hpp"
#include "cuda/architecture.hpp"
#include "cuda/compiler.hpp"
#include "cuda/disk_cache.hpp"

namespace onepass::cuda {
namespace {

CUdevice device_at(int index) {
  const int count = gpu_count();
  require(index >= 0 && index < count, "the CUDA device index (", index,
          ") must be at least 0 and less than the number of GPUs (", count, ")");
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, index), "opening a GPU");
  return device;
}

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, attribute, device), "reading a GPU's properties");
  return value;
}

int capability_of(CUdevice device) {
  return 10 * attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

CUmodule load_module(const KernelSource& source) {
  const DiskCache cache = DiskCache::from_environment();
  CUmodule module = nullptr;
  if (const auto cached = cache.find(source)) {
    if (driver().cuModuleLoadData(&module, cached->cubin.data()) == CUDA_SUCCESS) return module;
  }
  if (!may_compile()) {
    fail(ErrorCode::kUnavailable, "ONEPASS_NO_COMPILE is set, and the kernel cache ",
         cache.folder(), " has no usable \"", source.name, "\" for ", source.architecture,
         "; add it with onepass warm");
  }
  const CompiledKernel compiled = compile(source);
  check(driver().cuModuleLoadData(&module, compiled.cubin.data()), "loading a kernel");
  std::ignore = cache.store(source, compiled);  // Failing costs only the next process's time.
  return module;
}

}  // namespace

bool may_compile() { return os::environment("ONEPASS_NO_COMPILE").value_or("0") == "0"; }

int gpu_count() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "counting GPUs");
  return count;
}

DeviceInfo describe_gpu(int index) {
  const CUdevice device = device_at(index);
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), static_cast<int>(name.size()), device),
        "reading a GPU's name");
  const int capability = capability_of(device);
  const Architecture known = architecture_of(capability);
  DeviceInfo info{.device = {.kind = DeviceKind::kCuda, .index = index},
                  .name = name.data(),
                  .architecture = known.name != nullptr ? known.name : concat("sm_", capability)};
  if (known.name == nullptr) {
    info.unavailable = concat("cuda:", index, " (", info.name, ") is ", info.architecture,
                              ", and onepass has CUDA kernels only for ", architecture_names(),
                              "; use the Vulkan back end for this GPU");
  }
  return info;
}

Gpu::Scope::Scope(const Gpu& gpu) {
  CUcontext current = nullptr;
  check(api_->cuCtxGetCurrent(&current), "reading the current context");
  if (current == gpu.context_) return;
  check(api_->cuCtxPushCurrent(gpu.context_), "making a GPU current");
  pushed_ = true;
}

Gpu::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) api_->cuCtxPopCurrent(&popped);
}

Gpu& Gpu::at(int index) {
  static auto* const kGpus = new Memo<int, Gpu*>;
  return *kGpus->get(index, [index] { return new Gpu(index); });
}

Gpu::Gpu(int index) {
  const OutsideCapture outside_capture;
  if (const DeviceInfo info = describe_gpu(index); !info.unavailable.empty()) {
    fail(ErrorCode::kUnsupported, info.unavailable);
  }
  const CUdevice device = device_at(index);
  own_architecture_ = architecture_of(capability_of(device));
  architecture_ = architecture_to_run(own_architecture_);
  multiprocessors_ = attribute_of(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  max_shared_bytes_ = attribute_of(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  // Graphs gained the kind of edge that records an early start in CUDA 12.3.
  graphs_allow_early_start_ =
      driver_version().value_or(CudaVersion{}).at_least({.major = 12, .minor = 3});
  check(driver().cuDevicePrimaryCtxRetain(&context_, device), "creating a GPU's context");
}

CUfunction Gpu::load(KernelSource source) const {
  source.architecture = own_architecture_.name;
  if (architecture_.capability != own_architecture_.capability) {
    source.imitated = architecture_.capability;
  }
  const OutsideCapture outside_capture;
  const Driver& api = driver();
  CUfunction function = nullptr;
  check(api.cuModuleGetFunction(&function, load_module(source), source.entry.c_str()),
        "looking for a kernel's entry point");

  int static_bytes = 0;
  check(api.cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
        "reading a kernel's shared memory");
  check(api.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               max_shared_bytes_ - static_bytes),
        "raising a kernel's shared memory limit");
  return function;
}

int Gpu::multiprocessors_less(int sm_margin) const {
  require(sm_margin < multiprocessors_, "sm_margin (", sm_margin, ") must be less than the GPU's ",
          multiprocessors_, " multiprocessors");
  return multiprocessors_ - sm_margin;
}

Gpu::StreamState& Gpu::state_of(CUstream stream) const {
  return streams_[std::hash<CUstream>{}(stream) % streams_.size()];
}

std::unique_lock<std::recursive_mutex> Gpu::hold(CUstream stream) const {
  return std::unique_lock(state_of(stream).lock);
}

void Gpu::launch(CUfunction function, const Launch& launch, const void* params) const {
  const auto lock = hold(launch.stream);
  CUlaunchAttribute early_start{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early_start.value.programmaticStreamSerializationAllowed = 1;
  // Blocks that started early would sit in the margin of the kernel before them.
  const bool follows_margin =
      std::exchange(state_of(launch.stream).left_margin, launch.leaves_margin);
  const bool may_start_early =
      architecture_.starts_early() && !follows_margin &&
      (graphs_allow_early_start_ || capture_of(launch.stream).graph == nullptr);

  const CUlaunchConfig config{
      .gridDimX = static_cast<unsigned>(launch.blocks),
      .gridDimY = 1,
      .gridDimZ = 1,
      .blockDimX = static_cast<unsigned>(launch.threads),
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = static_cast<unsigned>(launch.shared_bytes),
      .hStream = launch.stream,
      .attrs = &early_start,
      .numAttrs = may_start_early ? 1U : 0U,
  };
  void* argument = const_cast<void*>(params);  // The driver only copies from it.
  check(driver().cuLaunchKernelEx(&config, function, &argument, nullptr), "launching a kernel");
}

}  // namespace onepass::cuda
