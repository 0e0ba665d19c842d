// The runtime's logic, against the mock driver and the real NVRTC.
#include "cuda/gpu.hpp"

#include <algorithm>
#include <fstream>
#include <future>
#include <latch>
#include <set>

#include "conformance/fixture.hpp"
#include "cuda/architecture.hpp"
#include "cuda/backend.hpp"
#include "cuda/disk_cache.hpp"
#include "feature_table.hpp"
#include "mock_driver.hpp"
#include "support.hpp"

namespace onepass::cuda {
namespace {

/// A `Gpu` lives as long as the process, so each test takes ones that no other has used.
Gpu& unused_gpu() {
  static int last = mock::kTuringGpu;
  return Gpu::at(++last);
}

KernelSource small_kernel() { return kernel_that_writes(1); }

CUfunction load_on(Gpu& gpu, int key, const auto& make_source) {
  const Gpu::Scope scope(gpu);
  return gpu.kernel({"test", {key}}, make_source);
}

/// The mock reads no tensor, so they may stay in host memory.
void pretend_to_move(Problem& problem, int gpu) {
  for (Tensor* tensor : conformance::Fixture::tensors_of(problem)) {
    tensor->device = {.kind = DeviceKind::kCuda, .index = gpu};
  }
}

class MockGpu : public WithEmptyCache {
 protected:
  void TearDown() override {
    mock::settings() = {};
    unsetenv("ONEPASS_IMITATE");
    unsetenv("ONEPASS_NO_COMPILE");
    WithEmptyCache::TearDown();
  }
};

TEST_F(MockGpu, OtherArchitecturesAreRefusedByName) {
  EXPECT_THAT([] { Gpu::at(mock::kTuringGpu); },
              throws(ErrorCode::kUnsupported, "cuda:0 (Mock GPU) is sm_75"));
  EXPECT_THAT([] { Gpu::at(mock::kTuringGpu); }, throws(ErrorCode::kUnsupported, "Vulkan"));
  const BackendInfo info = backend().info();
  EXPECT_EQ(info.unavailable, "");
  EXPECT_NE(info.devices.at(mock::kTuringGpu).unavailable, "");
  EXPECT_EQ(info.devices.at(1).architecture, "sm_90a");
}

TEST_F(MockGpu, ImitatesOnlyWhatItCanRun) {
  setenv("ONEPASS_IMITATE", "sm_86", 1);
  EXPECT_EQ(unused_gpu().architecture().shared_bytes(), 99 * 1024);
  for (const char* name : {"sm_80", "sm_89", "sm_90a"}) {
    setenv("ONEPASS_IMITATE", name, 1);
    EXPECT_THAT([] { return architecture_to_run(architecture_of(86)); },
                throws(ErrorCode::kInvalidArgument, "that sm_86 lacks"));
  }
  setenv("ONEPASS_IMITATE", "ampere", 1);
  EXPECT_THAT([] { unused_gpu(); }, throws(ErrorCode::kInvalidArgument, "sm_80, sm_86"));
}

TEST_F(MockGpu, AfterWarmNothingIsCompiled) {
  const auto attend = [](int queries) {
    conformance::Fixture fixture({.queries = conformance::dense(1, queries),
                                  .keys = conformance::cached({9000}),
                                  .dtype = DType::kBFloat16});
    pretend_to_move(fixture.problem, mock::kAmpereGpu);
    std::vector<std::byte> workspace(workspace_bytes(fixture.problem));
    CUstream_st stream;
    attention(fixture.problem, {.stream = &stream, .workspace = workspace});
  };
  setenv("ONEPASS_NO_COMPILE", "1", 1);
  EXPECT_THAT([&] { attend(1); }, throws(ErrorCode::kUnavailable, "for sm_86; add it with"));

  const conformance::Case sizes;
  warm("sm_86", std::array{LayerKind{.head_dim = sizes.head_dim, .value_dim = sizes.head_dim}});
  std::filesystem::permissions(folder, std::filesystem::perms::owner_write,
                               std::filesystem::perm_options::remove);
  for (const int queries : {1, 8000}) EXPECT_NO_THROW(attend(queries));
  EXPECT_FALSE(mock::settings().last_launch_started_early);
  std::filesystem::permissions(folder, std::filesystem::perms::owner_all);
}

TEST_F(MockGpu, WarmCoversAnOddHeadSizeThatIsReadInPlace) {
  const conformance::Case decode{.queries = conformance::dense(1, 1),
                                 .keys = conformance::cached({300}),
                                 .head_dim = 20,
                                 .cache = {.batch_indices = true}};
  conformance::Fixture fixture(decode);
  pretend_to_move(fixture.problem, mock::kAmpereGpu);
  warm("sm_86", std::array{LayerKind{.head_dim = decode.head_dim, .value_dim = decode.head_dim}});
  setenv("ONEPASS_NO_COMPILE", "1", 1);
  std::vector<std::byte> workspace(workspace_bytes(fixture.problem));
  CUstream_st stream;
  EXPECT_NO_THROW(attention(fixture.problem, {.stream = &stream, .workspace = workspace}));
}

TEST_F(MockGpu, HasTheDocumentedFeatures) {
  setenv("ONEPASS_NO_COMPILE", "1", 1);
  CUstream_st stream;
  for (const auto& [column, index] :
       {std::pair{"Hopper", mock::kAmpereGpu - 1}, {"Other NVIDIA", mock::kAmpereGpu}}) {
    EXPECT_THAT(untrue_cells(column, {DeviceKind::kCuda, index}, {.stream = &stream}),
                testing::IsEmpty());
  }
}

TEST_F(MockGpu, AnIndexWithNoGpuIsRefused) {
  for (const int index : {-1, mock::kGpus}) {
    EXPECT_THAT([&] { Gpu::at(index); }, throws(ErrorCode::kInvalidArgument, "device index"));
  }
}

TEST_F(MockGpu, Float32IsRefusedByName) {
  const Call call{.dtype = DType::kFloat32};
  EXPECT_THAT([&] { backend().forward(call, {}); }, throws(ErrorCode::kUnsupported, "float32"));
}

TEST_F(MockGpu, QuantisedBlocksAreRefusedByName) {
  const Call call{.device = {.kind = DeviceKind::kCuda, .index = mock::kGpus - 1},
                  .dtype = DType::kFloat16,
                  .key_dtype = DType::kFloat16,
                  .value_dtype = DType::kQ4_0};
  EXPECT_THAT([&] { backend().forward(call, {}); }, throws(ErrorCode::kUnsupported, "v is q4_0"));
}

TEST_F(MockGpu, TheAllocatorIsAskedOnlyForAMissingWorkspace) {
  const conformance::Case long_decode{.queries = conformance::dense(1, 1),
                                      .keys = conformance::cached({9000}),
                                      .kv_heads = 1,
                                      .dtype = DType::kBFloat16};
  conformance::Fixture fixture(long_decode);
  pretend_to_move(fixture.problem, mock::kGpus - 1);
  std::vector<std::size_t> requests;
  const auto record_and_fail = [](void* context, std::size_t bytes) -> std::byte* {
    static_cast<std::vector<std::size_t>*>(context)->push_back(bytes);
    return nullptr;
  };
  Execution execution{.allocator = {.allocate = record_and_fail, .context = &requests}};
  const auto call = [&] { attention(fixture.problem, execution); };
  EXPECT_THAT(call, throws(ErrorCode::kInvalidArgument, "allocator returned null"));
  std::byte too_small[1];
  execution.workspace = too_small;
  EXPECT_THAT(call, throws(ErrorCode::kInvalidArgument, "workspace has 1 bytes"));
  EXPECT_THAT(requests, testing::ElementsAre(workspace_bytes(fixture.problem)));
}

TEST_F(MockGpu, AMarginIsLeftFreeEvenByTheNextKernel) {
  const conformance::Case decode{.queries = conformance::dense(1, 1),
                                 .keys = conformance::cached({9000}),
                                 .kv_heads = 1,
                                 .dtype = DType::kBFloat16};
  conformance::Fixture fixture(decode);
  pretend_to_move(fixture.problem, mock::kGpus - 2);
  std::vector<std::byte> workspace(workspace_bytes(fixture.problem));
  CUstream_st stream;
  const auto launch = [&](int margin) {
    attention(fixture.problem, {.stream = &stream, .workspace = workspace, .sm_margin = margin});
    return std::pair(mock::settings().last_launch_blocks,
                     mock::settings().last_launch_started_early);
  };
  EXPECT_EQ(launch(12), std::pair(120U, true));
  EXPECT_EQ(launch(131), std::pair(1U, false));
  EXPECT_EQ(launch(0), std::pair(132U, false));
  EXPECT_EQ(launch(0), std::pair(132U, true));
  for (const int margin : {-1, 132}) {
    EXPECT_THAT([&] { launch(margin); }, throws(ErrorCode::kInvalidArgument, "sm_margin"));
  }
}

TEST_F(MockGpu, AMarginNeedsNoMoreWorkspace) {
  setenv("ONEPASS_NO_COMPILE", "1", 1);
  // Around the largest batch whose shared prefixes have counters enough.
  for (int batch = 980; batch <= 1020; batch += 5) {
    const conformance::Case crowd{.queries = conformance::dense(batch, 1),
                                  .heads = 8,
                                  .head_dim = 8,
                                  .cache = {.page_size = 1},
                                  .plan = conformance::Planning::kFresh};
    conformance::Fixture fixture(crowd);
    pretend_to_move(fixture.problem, mock::kGpus - 3);
    std::vector<std::byte> workspace(workspace_bytes(fixture.problem));
    CUstream_st stream;
    for (const int margin : {8, 64}) {
      const Execution execution{.stream = &stream, .workspace = workspace, .sm_margin = margin};
      // It gets as far as needing its kernel.
      EXPECT_THAT([&] { attention(fixture.problem, execution); },
                  throws(ErrorCode::kUnavailable, "ONEPASS_NO_COMPILE"));
    }
  }
}

TEST_F(MockGpu, AScopeRestoresTheCallersContext) {
  const Gpu& first = unused_gpu();
  const Gpu::Scope outer(first);
  const std::vector<CUcontext> callers = mock::context_stack();
  {
    const Gpu::Scope same(first);
    EXPECT_EQ(mock::context_stack(), callers);
    const Gpu::Scope other(unused_gpu());
    EXPECT_NE(mock::context_stack().back(), callers.back());
  }
  EXPECT_EQ(mock::context_stack(), callers);
}

TEST_F(MockGpu, AKernelMayUseAllSharedMemory) {
  EXPECT_EQ(load_on(unused_gpu(), 0, small_kernel)->max_dynamic_shared_bytes,
            mock::kSharedBytes - mock::kStaticSharedBytes);
}

TEST_F(MockGpu, ThreadsThatWantOneKernelLoadItOnce) {
  Gpu& gpu = unused_gpu();
  const int before = mock::modules_loaded();
  std::vector<std::future<CUfunction>> threads(8);
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] { return load_on(gpu, 0, small_kernel); });
  }
  std::set<CUfunction> functions;
  for (auto& thread : threads) functions.insert(thread.get());
  EXPECT_EQ(functions.size(), 1U);
  EXPECT_EQ(mock::modules_loaded(), before + 1);
}

TEST_F(MockGpu, DifferentKernelsDoNotWaitForEachOther) {
  Gpu& gpu = unused_gpu();
  std::latch both_started(2);
  const auto load = [&](int key) {
    return load_on(gpu, key, [&] {
      both_started.arrive_and_wait();
      return kernel_that_writes(key);
    });
  };
  auto other = std::async(std::launch::async, load, 1);
  CUfunction own = load(2);
  EXPECT_NE(own, other.get());
}

TEST_F(MockGpu, AFailureIsNotRemembered) {
  Gpu& gpu = unused_gpu();
  const auto broken = [] { return KernelSource{.text = "not C++"}; };
  EXPECT_THAT([&] { load_on(gpu, 0, broken); }, throws(ErrorCode::kInternal, "could not compile"));
  EXPECT_NE(load_on(gpu, 0, small_kernel), nullptr);
}

TEST_F(MockGpu, ACachedKernelIsNotCompiled) {
  const auto uncompilable = [] { return KernelSource{.text = "not C++"}; };
  ASSERT_FALSE(DiskCache(folder).store(uncompilable(), compile(small_kernel())));
  EXPECT_NE(load_on(unused_gpu(), 0, uncompilable), nullptr);
}

TEST_F(MockGpu, AnEntryThatTheDriverRejectsIsCompiledAgain) {
  const DiskCache cache(folder);
  ASSERT_FALSE(cache.store(small_kernel(), {.cubin = "not a cubin", .compiler_major = 12}));
  EXPECT_NE(load_on(unused_gpu(), 0, small_kernel), nullptr);
  EXPECT_EQ(cache.find(small_kernel()).value_or(CompiledKernel{}).cubin,
            compile(small_kernel()).cubin);
}

TEST_F(MockGpu, AnEntryFromACompilerNewerThanTheDriverIsIgnored) {
  const DiskCache cache(folder);
  ASSERT_FALSE(cache.store(small_kernel(), {.cubin = "cubin", .compiler_major = 13}));
  EXPECT_TRUE(cache.find(small_kernel()));
  mock::settings().version = 12080;
  EXPECT_FALSE(cache.find(small_kernel()));
}

TEST_F(MockGpu, ACacheThatCannotBeWrittenFailsNoCall) {
  std::ofstream(folder) << "a file in the folder's place";
  EXPECT_NE(load_on(unused_gpu(), 0, small_kernel), nullptr);
}

TEST_F(MockGpu, CountersFollowAStreamsIdentityAndNotItsHandle) {
  Gpu& gpu = unused_gpu();
  const Gpu::Scope scope(gpu);
  CUstream_st stream{.id = 1};
  const unsigned* const first = gpu.counters(&stream);
  EXPECT_EQ(gpu.counters(&stream), first);
  stream.id = 2;
  EXPECT_NE(gpu.counters(&stream), first);
}

TEST_F(MockGpu, TheFirstCallsWorkInsideACaptureAndItsStreamsShareNoCounter) {
  CUgraph_st graph;
  // More than one allocation serves.
  std::vector<CUstream_st> captured(100, {.capturing = &graph});
  CUstream_st eager{.id = 2};
  mock::settings().global_capture = true;

  Gpu& gpu = unused_gpu();
  const Gpu::Scope scope(gpu);
  EXPECT_NE(gpu.kernel({"test"}, small_kernel), nullptr);
  std::set<unsigned*> blocks{gpu.counters(&eager)};
  for (CUstream_st& stream : captured) blocks.insert(gpu.counters(&stream));
  EXPECT_EQ(blocks.size(), captured.size() + 1);
  for (unsigned* const block : blocks) {
    EXPECT_EQ(std::count(block, block + kCounterWords, 0U), kCounterWords);
    std::fill_n(block, kCounterWords, 1U);
  }
  EXPECT_EQ(mock::capture_mode(), CU_STREAM_CAPTURE_MODE_GLOBAL);
  graph.destroy();
}

TEST_F(MockGpu, CapturedLaunchesShareCountersOnlyIfTheyAreOrdered) {
  Gpu& gpu = unused_gpu();
  CUgraph_st graph;
  CUstream_st stream{.capturing = &graph, .capture_id = 1};
  const auto counters = [&] {
    const Gpu::Scope scope(gpu);
    return gpu.counters(&stream);
  };
  const unsigned* const first = counters();
  EXPECT_EQ(counters(), first);
  // On another thread, the same handle may be that thread's default stream.
  EXPECT_NE(std::async(std::launch::async, counters).get(), first);
  stream.capture_id = 2;
  EXPECT_NE(counters(), first);
  stream.capturing = nullptr;
  EXPECT_NE(counters(), first);
  graph.destroy();
}

TEST_F(MockGpu, AGraphGivesItsCountersBack) {
  Gpu& gpu = unused_gpu();
  const Gpu::Scope scope(gpu);
  CUgraph_st graph;
  CUstream_st stream{.id = 1, .capturing = &graph};
  const unsigned* const first = gpu.counters(&stream);
  graph.destroy();
  ++stream.capture_id;
  EXPECT_EQ(gpu.counters(&stream), first);
  graph.destroy();
}

TEST_F(MockGpu, KernelsStartEarlyExceptInTheGraphsOfOldDrivers) {
  const auto starts_early = [](int version, CUgraph graph) {
    mock::settings().version = version;
    CUstream_st stream{.capturing = graph};
    unused_gpu().launch(nullptr, {.blocks = 1, .threads = 1, .stream = &stream}, nullptr);
    return mock::settings().last_launch_started_early;
  };
  CUgraph_st graph;
  EXPECT_TRUE(starts_early(12020, nullptr));
  EXPECT_FALSE(starts_early(12020, &graph));
  EXPECT_TRUE(starts_early(12030, &graph));
}

TEST_F(MockGpu, AFailedLaunchIsAnError) {
  EXPECT_THAT([] { unused_gpu().launch(nullptr, {.blocks = 0}, nullptr); },
              throws(ErrorCode::kInternal, "launching a kernel: error 1 (MOCK_ERROR)"));
}

TEST(MockDriverDeathTest, AnOldDriverSaysWhatToInstall) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto open_old = [] {
    mock::settings().version = 11080;
    driver();
  };
  EXPECT_EXIT(print_error_and_exit(open_old), exits_with(ErrorCode::kUnavailable),
              "older than CUDA 12.*525 or later");
}

TEST(MockDriverDeathTest, ADriverThatDoesNotStartSaysWhy) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto open_without_gpu = [] {
    mock::settings().init_result = CUDA_ERROR_NO_DEVICE;
    driver();
  };
  EXPECT_EXIT(print_error_and_exit(open_without_gpu), exits_with(ErrorCode::kUnavailable),
              "did not start: error 100");
}

TEST(MockDriverDeathTest, ACuda12DriverGetsNvrtc12OrSaysToInstallIt) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto find_compiler = [] {
    unsetenv("ONEPASS_NVRTC");
    mock::settings().version = 12040;
    add_library_folder(ONEPASS_NVRTC_FOLDER);
    const int major = nvrtc().version.major;
    fail(ErrorCode::kUnavailable, "found NVRTC ", major);
  };
  EXPECT_EXIT(print_error_and_exit(find_compiler), exits_with(ErrorCode::kUnavailable),
              "found NVRTC 12|pip install 'onepass\\[cu12\\]'");
}

}  // namespace
}  // namespace onepass::cuda
