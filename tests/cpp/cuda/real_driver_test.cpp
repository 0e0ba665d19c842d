// The runtime against this machine's driver, or the lack of one.
#include <future>
#include <memory>

#include "core/os.hpp"
#include "cuda/backend.hpp"
#include "cuda/gpu.hpp"
#include "support.hpp"

namespace onepass::cuda {
namespace {

constexpr int kBlocks = 64;

struct CountParams {
  unsigned* counter;
  unsigned* total;
};

/// Each block adds its ticket to the total, and the last resets the counter.
KernelSource count_kernel() {
  return {.name = "count", .entry = "count", .text = R"(
struct CountParams { unsigned* counter; unsigned* total; };
extern "C" __global__ void count(CountParams params) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  atomicAdd(params.total, atomicInc(params.counter, gridDim.x - 1));
})"};
}

constexpr unsigned kTotalOfOneLaunch = kBlocks * (kBlocks - 1) / 2;

/// Calls a driver function that the library itself has no use for.
template <typename FunctionPointer, typename... Arguments>
void call(const char* symbol, Arguments... arguments) {
  const auto library = os::Library::open("libcuda.so.1");
  if (!library) fail(ErrorCode::kUnavailable, "no driver");
  check(library->function<FunctionPointer>(symbol)(arguments...), symbol);
}

class RealGpu : public WithEmptyCache {
 protected:
  void SetUp() override {
    WithEmptyCache::SetUp();
    if (const BackendInfo info = backend().info(); !info.unavailable.empty()) {
      GTEST_SKIP() << info.unavailable;
    }
    scope.emplace(Gpu::at(0));
    total = backend().allocate(0, sizeof(unsigned));
    const unsigned zero = 0;
    backend().copy(0, total.get(), &zero, sizeof zero, Direction::kToDevice);
    check(driver().cuStreamSynchronize(nullptr), "zeroing the total");
  }

  static CUstream new_stream() {
    CUstream stream = nullptr;
    check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
    return stream;
  }

  /// Returns the counter that the launch uses.
  unsigned* count_on(CUstream stream) const {
    Gpu& gpu = Gpu::at(0);
    const Gpu::Scope on_this_thread(gpu);
    const CountParams params{.counter = gpu.counters(stream),
                             .total = reinterpret_cast<unsigned*>(total.get())};
    gpu.launch(gpu.kernel({"count"}, count_kernel),
               {.blocks = kBlocks, .threads = 1, .shared_bytes = 200 * 1024, .stream = stream},
               &params);
    return params.counter;
  }

  [[nodiscard]] unsigned final_total() const {
    call<PFN_cuCtxSynchronize_v2000>("cuCtxSynchronize");
    unsigned value = 0;
    backend().copy(0, &value, total.get(), sizeof value, Direction::kToHost);
    return value;
  }

  std::optional<Gpu::Scope> scope;
  std::shared_ptr<std::byte> total;
};

TEST_F(RealGpu, FirstCallsWorkInsideAndBesideAGlobalCapture) {
  CUstream captured = new_stream();
  CUstream eager = new_stream();
  call<PFN_cuStreamBeginCapture_v10010>("cuStreamBeginCapture_v2", captured,
                                        CU_STREAM_CAPTURE_MODE_GLOBAL);
  const unsigned* const first = count_on(captured);
  EXPECT_NE(std::async(std::launch::async, [&] { return count_on(eager); }).get(), first);
  EXPECT_EQ(count_on(captured), first);
  CUgraph graph = nullptr;
  call<PFN_cuStreamEndCapture_v10000>("cuStreamEndCapture", captured, &graph);

  CUgraphExec executable = nullptr;
  call<PFN_cuGraphInstantiateWithFlags_v11040>("cuGraphInstantiateWithFlags", &executable, graph,
                                               0ULL);
  call<PFN_cuGraphDestroy_v10000>("cuGraphDestroy", graph);
  for (int replay = 0; replay < 10; ++replay) {
    call<PFN_cuGraphLaunch_v10000>("cuGraphLaunch", executable, eager);
    count_on(captured);
  }
  EXPECT_EQ(final_total(), (1 + 10 * 3) * kTotalOfOneLaunch);
  call<PFN_cuGraphExecDestroy_v10000>("cuGraphExecDestroy", executable);
}

TEST_F(RealGpu, EveryDefaultStreamHasItsOwnCounter) {
  const unsigned* const legacy = count_on(nullptr);
  const unsigned* const own = count_on(CU_STREAM_PER_THREAD);
  const unsigned* const others =
      std::async(std::launch::async, [&] { return count_on(CU_STREAM_PER_THREAD); }).get();
  EXPECT_EQ(count_on(CU_STREAM_LEGACY), legacy);
  EXPECT_NE(own, legacy);
  EXPECT_NE(own, others);
  EXPECT_EQ(final_total(), 4 * kTotalOfOneLaunch);
}

TEST(MissingDriver, SaysWhatToInstall) {
  if (os::Library::open("libcuda.so.1")) GTEST_SKIP() << "this machine has a CUDA driver";
  EXPECT_THAT([] { Gpu::at(0); }, throws(ErrorCode::kUnavailable, "install NVIDIA's driver"));
  const BackendInfo info = backend().info();
  EXPECT_THAT(info.unavailable, testing::HasSubstr("install NVIDIA's driver"));
  EXPECT_THAT(info.devices, testing::IsEmpty());
}

}  // namespace
}  // namespace onepass::cuda
