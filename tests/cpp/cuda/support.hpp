// What the tests of the CUDA runtime share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>
#include <vector>

#include "core/errors.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/nvrtc.hpp"
#include "onepass/system.hpp"

namespace onepass::cuda {

inline KernelSource kernel_that_writes(int value) {
  return {
      .name = concat("write ", value),
      .entry = "write",
      .text = concat("extern \"C\" __global__ void write(int* out) { *out = ", value, "; }"),
  };
}

inline auto throws(ErrorCode code, const std::string& words) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::code, code),
                     testing::Property(&Error::what, testing::HasSubstr(words))));
}

/// For EXPECT_EXIT, which runs it in a process that has opened no library yet.
[[noreturn]] void print_error_and_exit(const auto& action) {
  try {
    action();
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    std::_Exit(static_cast<int>(error.code()));
  }
  std::_Exit(0);
}

inline auto exits_with(ErrorCode code) { return testing::ExitedWithCode(static_cast<int>(code)); }

class WithEmptyCache : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "onepass-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    root = name;
    folder = root / "cache";
    setenv("ONEPASS_CACHE_DIR", folder.c_str(), 1);

    add_library_folder(ONEPASS_NVRTC_FOLDER);
    try {
      nvrtc();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  void TearDown() override { std::filesystem::remove_all(root); }

  [[nodiscard]] std::vector<std::filesystem::path> files() const {
    return {std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator()};
  }

  std::filesystem::path root;
  std::filesystem::path folder;  ///< Inside `root`, and not created yet.
};

}  // namespace onepass::cuda
