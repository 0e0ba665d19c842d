#include "cuda/compiler.hpp"

#include <array>
#include <fstream>

#include "cuda/embedded_headers.hpp"
#include "support.hpp"

namespace onepass::cuda {
namespace {

using testing::HasSubstr;

using Compiler = WithEmptyCache;
using Warm = WithEmptyCache;

constexpr std::array kSmallLayer{LayerKind{.head_dim = 64, .value_dim = 64}};

TEST_F(Compiler, GivesACubinAndTheAssemblersReport) {
  const CompiledKernel kernel = compile(kernel_that_writes(1));
  EXPECT_THAT(kernel.cubin, testing::StartsWith("\177ELF"));
  EXPECT_THAT(kernel.log, HasSubstr("0 bytes spill stores"));
  EXPECT_EQ(kernel.compiler_major, nvrtc().version.major);
}

TEST_F(Compiler, FindsTheEmbeddedHeaders) {
  KernelSource source = kernel_that_writes(1);
  source.text += R"(
#include "core/portable/range.hpp"
#include "onepass/dtype.hpp"
static_assert(onepass::bytes_of(onepass::DType::kBFloat16) == 2);
)";
  EXPECT_NO_THROW(compile(source));
}

TEST_F(Compiler, PassesOnItsMessages) {
  KernelSource source = kernel_that_writes(1);
  source.text += "static_assert(false, \"too many registers\");";
  EXPECT_THAT([&] { compile(source); }, throws(ErrorCode::kInternal, "too many registers"));
}

TEST_F(Warm, ReportsTheLinesOfTheCallersFunctions) {
  const auto warm_with = [](const Function& mask, const Function& scores) {
    const std::array layers{LayerKind{.head_dim = 64,
                                      .value_dim = 64,
                                      .backward = true,
                                      .mask_function = &mask,
                                      .score_function = &scores}};
    return [=] { warm("sm_90a", layers); };
  };
  const Function all{"return true;"};
  const Function same{"return score;", "return 1;"};
  EXPECT_THAT(warm_with({"int limit = 3;\nreturn key < limti;"}, same),
              throws(ErrorCode::kInvalidArgument, "mask_function(2): error"));
  EXPECT_THAT(warm_with(all, {"return scores;", "return 1;"}),
              throws(ErrorCode::kInvalidArgument, "score_function(1): error"));
  EXPECT_THAT(warm_with(all, {"return score;", "\n\nreturn one;"}),
              throws(ErrorCode::kInvalidArgument, "derivative(3): error"));
}

TEST(CompilationKey, HoldsTheHeadersAndTheOptions) {
  const std::string key = compilation_key(kernel_that_writes(1));
  EXPECT_THAT(key, HasSubstr(embedded_headers_digest()));
  EXPECT_THAT(key, HasSubstr("--register-usage-level=10"));
}

TEST(NvrtcDeathTest, AMissingLibrarySaysWhatToInstall) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto open_missing = [] {
    setenv("ONEPASS_NVRTC", "/missing/libnvrtc.so.13", 1);
    nvrtc();
  };
  EXPECT_EXIT(print_error_and_exit(open_missing), exits_with(ErrorCode::kUnavailable),
              "ONEPASS_NVRTC.*/missing/libnvrtc.so.13.*pip install 'onepass\\[cu13\\]'");
}

TEST(NvrtcDeathTest, AnotherLibraryIsRefused) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto open_other = [] {
    setenv("ONEPASS_NVRTC", "libm.so.6", 1);
    nvrtc();
  };
  EXPECT_EXIT(print_error_and_exit(open_other), exits_with(ErrorCode::kUnavailable),
              "libm.so.6 is not NVRTC");
}

TEST_F(Warm, CompilesEachKernelOnceAndThenFindsIt) {
  const std::array twice{kSmallLayer[0], kSmallLayer[0]};
  std::vector<WarmedKernel> cold;
  warm("sm_90", twice, [&](const WarmedKernel& kernel) { cold.push_back(kernel); });
  ASSERT_FALSE(cold.empty());
  EXPECT_EQ(files().size(), cold.size());
  EXPECT_EQ(cold[0].total, std::ssize(cold));
  EXPECT_THAT(cold, testing::Each(testing::Field(&WarmedKernel::was_cached, false)));

  std::vector<bool> was_cached;
  warm("sm_90a", kSmallLayer,
       [&](const WarmedKernel& kernel) { was_cached.push_back(kernel.was_cached); });
  EXPECT_EQ(was_cached, std::vector(cold.size(), true));
}

TEST_F(Warm, FailsIfTheCacheCannotBeWritten) {
  std::ofstream(folder) << "a file in the folder's place";
  EXPECT_THAT([] { warm("sm_90a", kSmallLayer); },
              throws(ErrorCode::kUnavailable, "cannot write to the kernel cache"));
}

TEST_F(Warm, RefusesWhatHasNoKernels) {
  EXPECT_THAT([] { warm("sm_75", kSmallLayer); },
              throws(ErrorCode::kInvalidArgument, "sm_80, sm_86, sm_87, sm_89, sm_90a, sm_100"));
  EXPECT_THAT([] { warm("sm_90a", std::array{LayerKind{.dtype = DType::kFloat32}}); },
              throws(ErrorCode::kUnsupported, "float32"));
  EXPECT_THAT([] { warm("sm_90a", std::array{LayerKind{.cache_dtype = DType::kInt32}}); },
              throws(ErrorCode::kInvalidArgument, "cache_dtype (int32)"));
  EXPECT_THAT([] { warm("sm_90a", std::array{LayerKind{.float8_queries = true}}); },
              throws(ErrorCode::kInvalidArgument, "need a float8 cache_dtype"));
  EXPECT_THAT([] { warm("sm_90a", std::array{LayerKind{.value_dim = 513}}); },
              throws(ErrorCode::kInvalidArgument, "value_dim (513)"));
  EXPECT_FALSE(std::filesystem::exists(folder));
}

}  // namespace
}  // namespace onepass::cuda
