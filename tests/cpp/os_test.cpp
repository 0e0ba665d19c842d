// Every operating system gives the library the same services.
#include "core/os.hpp"

#include <gmock/gmock.h>

#include <filesystem>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "core/cache_folder.hpp"
#include "system_calls.hpp"

namespace onepass {
namespace {

namespace fs = std::filesystem;
using testing::Optional;

#ifdef _WIN32
constexpr const char* kMathLibrary = "msvcrt.dll";
constexpr const char* kCacheVariable = "LOCALAPPDATA";
#else
constexpr const char* kMathLibrary = "libm.so.6";
constexpr const char* kCacheVariable = "XDG_CACHE_HOME";
#endif

TEST(Library, GivesItsFunctionsAndItsPath) {
  for (const auto& library :
       {os::Library::open(kMathLibrary), os::Library::find_loaded(kMathLibrary)}) {
    if (!library) FAIL() << kMathLibrary << " was not found";
    using Function = double (*)(double);
    EXPECT_EQ(library->function<Function>("sqrt")(9), 3);
    EXPECT_EQ(library->function<Function>("nonsense"), nullptr);
    EXPECT_TRUE(fs::exists(library->path()));
  }
}

TEST(Library, NamesOneThatIsMissing) {
  std::string why;
  EXPECT_FALSE(os::Library::open("nonsense", &why));
  EXPECT_THAT(why, testing::HasSubstr("nonsense"));
  EXPECT_FALSE(os::Library::find_loaded("nonsense"));
}

TEST(ThreadMemory, IsKeptByOneThreadUntilItEnds) {
  const auto data = std::make_shared<int>();
  std::thread([&] {
    os::thread_memory().data = data;
    EXPECT_EQ(os::thread_memory().data, data);
    std::thread([] { EXPECT_EQ(os::thread_memory().data, nullptr); }).join();
  }).join();
  EXPECT_EQ(data.use_count(), 1);
}

class Folder : public testing::Test {
 protected:
  void SetUp() override { fs::remove_all(root); }
  void TearDown() override { fs::remove_all(root); }

  [[nodiscard]] std::vector<fs::path> files() const {
    return {fs::directory_iterator(cache.path()), {}};
  }

  fs::path root =
      fs::temp_directory_path() / testing::UnitTest::GetInstance()->current_test_info()->name();
  // No code page of Windows has all of these letters.
  CacheFolder cache{root / u8"Zoë Иванова 李" / "onepass"};
};

TEST_F(Folder, LiesInTheUsersCacheFolderWhateverItsName) {
  const fs::path chosen = os::environment_path("ONEPASS_CACHE_DIR").value_or("");
  const fs::path usual = os::environment_path(kCacheVariable).value_or("");
  set_environment("ONEPASS_CACHE_DIR", "");
  set_environment(kCacheVariable, cache.path().parent_path());
  EXPECT_EQ(CacheFolder::from_environment().path(), cache.path());
  set_environment("ONEPASS_CACHE_DIR", chosen);
  set_environment(kCacheVariable, usual);
}

TEST_F(Folder, KeepsEveryByteOfTheLatestEntry) {
  std::string bytes = "\r\n";
  for (int byte = 0; byte < 256; ++byte) bytes += static_cast<char>(byte);
  EXPECT_FALSE(cache.find("key"));
  EXPECT_FALSE(cache.store("key", "older"));
  EXPECT_FALSE(cache.store("key", bytes));
  EXPECT_THAT(cache.find("key"), Optional(bytes));
  EXPECT_EQ(files().size(), 1);
}

TEST_F(Folder, LeavesNothingBehindIfAnEntryCannotBeReplaced) {
  ASSERT_FALSE(cache.store("key", "contents"));
  const fs::path entry = files().at(0);
  fs::remove(entry);
  fs::create_directories(entry / "in the way");
  EXPECT_TRUE(cache.store("key", "contents"));
  EXPECT_FALSE(cache.find("key"));
  EXPECT_EQ(files().size(), 1);
}

}  // namespace
}  // namespace onepass
