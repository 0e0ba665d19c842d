#include "cuda/disk_cache.hpp"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <functional>

#include "support.hpp"

namespace onepass::cuda {
namespace {

namespace fs = std::filesystem;

constexpr uid_t kNobody = 65534;

std::string read_file(const fs::path& path) {
  return concat(std::ifstream(path, std::ios::binary).rdbuf());
}

void overwrite(const fs::path& path, const std::string& contents) {
  std::ofstream(path, std::ios::binary) << contents;
}

/// The child exits with 0 if `succeeds()`.
pid_t start_process(const std::function<bool()>& succeeds) {
  const pid_t child = fork();
  if (child == 0) std::_Exit(succeeds() ? 0 : 1);
  return child;
}

int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

void limit_file_size(rlim_t bytes) {
  const rlimit size{.rlim_cur = bytes, .rlim_max = bytes};
  const rlimit no_core_dump{};
  setrlimit(RLIMIT_FSIZE, &size);
  setrlimit(RLIMIT_CORE, &no_core_dump);
}

class Cache : public WithEmptyCache {
 protected:
  void SetUp() override {
    WithEmptyCache::SetUp();
    if (IsSkipped()) return;
    cache = DiskCache::from_environment();
    kernel = compile(source);
  }

  fs::path store_entry() {
    EXPECT_FALSE(cache.store(source, kernel));
    return files().at(0);
  }

  [[nodiscard]] bool finds_the_kernel() const {
    const auto found = cache.find(source);
    return found && found->cubin == kernel.cubin && found->compiler_major == kernel.compiler_major;
  }

  [[nodiscard]] bool fails_to_store_with(std::errc reason) const {
    return cache.store(source, kernel) == reason && !cache.find(source);
  }

  DiskCache cache{{}};
  KernelSource source = kernel_that_writes(1);
  CompiledKernel kernel;
};

TEST_F(Cache, FindsWhatWasStored) {
  EXPECT_FALSE(cache.find(source));
  store_entry();
  EXPECT_TRUE(finds_the_kernel());
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
}

TEST_F(Cache, MissesForAnotherTextOrArchitecture) {
  store_entry();
  EXPECT_FALSE(cache.find(kernel_that_writes(2)));
  source.architecture = "sm_90";
  EXPECT_FALSE(cache.find(source));
}

TEST_F(Cache, IgnoresAnEntryOfAnyOtherLength) {
  const fs::path entry = store_entry();
  const std::uintmax_t whole = fs::file_size(entry);
  fs::resize_file(entry, whole + 1);
  EXPECT_FALSE(cache.find(source));
  for (std::uintmax_t missing = 1; missing <= whole; ++missing) {
    fs::resize_file(entry, whole - missing);
    ASSERT_FALSE(cache.find(source)) << missing << " bytes short";
  }
}

TEST_F(Cache, IgnoresAnEntryWithAnyByteChanged) {
  const fs::path entry = store_entry();
  const std::string intact = read_file(entry);
  std::fstream file(entry, std::ios::binary | std::ios::in | std::ios::out);
  for (std::size_t offset = 0; offset < intact.size(); ++offset) {
    const auto position = static_cast<std::streamoff>(offset);
    file.seekp(position).put(static_cast<char>(~intact[offset])).flush();
    ASSERT_FALSE(cache.find(source)) << "byte " << offset;
    file.seekp(position).put(intact[offset]).flush();
  }
  EXPECT_TRUE(finds_the_kernel());
}

TEST_F(Cache, IgnoresAndReplacesAnotherKernelsEntry) {
  const fs::path entry = store_entry();
  fs::remove(entry);
  const KernelSource other = kernel_that_writes(2);
  ASSERT_FALSE(cache.store(other, compile(other)));
  fs::rename(files().at(0), entry);
  EXPECT_FALSE(cache.find(source));

  store_entry();
  EXPECT_TRUE(finds_the_kernel());
}

TEST_F(Cache, IgnoresAnEntryThatIsNotAPlainFile) {
  const fs::path entry = store_entry();
  fs::remove(entry);
  ASSERT_EQ(mkfifo(entry.c_str(), S_IRWXU), 0);
  EXPECT_FALSE(cache.find(source));

  fs::remove(entry);
  fs::create_directory(entry);
  EXPECT_TRUE(fails_to_store_with(std::errc::is_a_directory));
}

TEST_F(Cache, IgnoresAnEntryThatOthersCanWrite) {
  fs::permissions(store_entry(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_FALSE(cache.find(source));
}

TEST_F(Cache, IgnoresAnotherUsersEntry) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can give a file away";
  ASSERT_EQ(chown(store_entry().c_str(), kNobody, kNobody), 0);
  EXPECT_FALSE(cache.find(source));
}

TEST_F(Cache, AReadOnlyFolderIsReadAndNotWritten) {
  store_entry();
  fs::permissions(root, static_cast<fs::perms>(0755));
  fs::permissions(folder, static_cast<fs::perms>(0555));
  const pid_t reader = start_process([&] {
    if (geteuid() == 0 && setuid(kNobody) != 0) return false;  // Root may write anywhere.
    return finds_the_kernel() &&
           cache.store(kernel_that_writes(2), kernel) == std::errc::permission_denied;
  });
  EXPECT_EQ(status_of(reader), 0);
  fs::permissions(folder, fs::perms::owner_all);
}

TEST_F(Cache, AFileInTheFoldersPlaceIsLeftAlone) {
  overwrite(folder, "notes");
  EXPECT_TRUE(fails_to_store_with(std::errc::not_a_directory));
  EXPECT_EQ(read_file(folder), "notes");
}

TEST_F(Cache, FallsBackOnTheUsersFolderAndThenOnNone) {
  const pid_t child = start_process([&] {
    const auto folder_is = [](const fs::path& expected) {
      return DiskCache::from_environment().folder() == expected;
    };
    unsetenv("ONEPASS_CACHE_DIR");
    setenv("HOME", "/home/user", 1);
    setenv("XDG_CACHE_HOME", "/caches", 1);
    if (!folder_is("/caches/onepass")) return false;
    setenv("XDG_CACHE_HOME", "", 1);
    if (!folder_is("/home/user/.cache/onepass")) return false;
    unsetenv("HOME");
    cache = DiskCache::from_environment();
    return folder_is("") && fails_to_store_with(std::errc::no_such_file_or_directory);
  });
  EXPECT_EQ(status_of(child), 0);
}

TEST_F(Cache, AFullDiskLeavesNothingBehind) {
  const pid_t writer = start_process([&] {
    limit_file_size(kernel.cubin.size() / 2);
    return std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR &&
           fails_to_store_with(std::errc::file_too_large);
  });
  EXPECT_EQ(status_of(writer), 0);
  EXPECT_THAT(files(), testing::IsEmpty());
}

TEST_F(Cache, AKilledWritersLeftoversBlockNothing) {
  const pid_t writer = start_process([&] {
    limit_file_size(kernel.cubin.size() / 2);
    return !cache.store(source, kernel);
  });
  ASSERT_TRUE(testing::KilledBySignal(SIGXFSZ)(status_of(writer)));
  ASSERT_EQ(files().size(), 1U);

  EXPECT_FALSE(cache.find(source));
  store_entry();
  EXPECT_TRUE(finds_the_kernel());
}

TEST_F(Cache, EightColdProcessesNeverSeeHalfAnEntry) {
  std::vector<pid_t> children(8);
  for (pid_t& child : children) {
    child = start_process([&] {
      const CompiledKernel own = cache.find(source).value_or(compile(source));
      for (int round = 0; round < 20; ++round) {
        if (cache.store(source, own) || !finds_the_kernel()) return false;
      }
      return true;
    });
  }
  for (const pid_t child : children) EXPECT_EQ(status_of(child), 0);
  EXPECT_EQ(files().size(), 1U);
}

}  // namespace
}  // namespace onepass::cuda
