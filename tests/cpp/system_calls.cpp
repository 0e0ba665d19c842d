#include "system_calls.hpp"

#include <cstdlib>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace onepass {

#ifdef _WIN32

void set_environment(const char* name, const std::filesystem::path& value) {
  _wputenv_s(std::filesystem::path(name).c_str(), value.c_str());
}

std::shared_ptr<void> reserve_memory(std::size_t bytes) {
  void* memory = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (memory == nullptr) return nullptr;
  return {memory, [](void* start) { VirtualFree(start, 0, MEM_RELEASE); }};
}

#else

void set_environment(const char* name, const std::filesystem::path& value) {
  setenv(name, value.c_str(), 1);
}

std::shared_ptr<void> reserve_memory(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  return {memory, [bytes](void* start) { munmap(start, bytes); }};
}

#endif

}  // namespace onepass
