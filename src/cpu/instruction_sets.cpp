#include "cpu/instruction_sets.hpp"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace onepass::cpu {
namespace {

#if defined(__x86_64__) && defined(__linux__)

/// Linux saves the tile registers only for a process that has asked it to.
bool obtain_amx() {
  constexpr unsigned kTilesAndBFloat16 = 1U << 24 | 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

#endif

}  // namespace

std::vector<InstructionSet> supported_instruction_sets() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with these two has F16C, which not every compiler can ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
  std::vector<InstructionSet> sets;
#ifdef __linux__
  if (has_bf16 && obtain_amx()) sets.push_back({"amx", &kAvx512Kernels, &kAmxKernels});
#endif
  if (has_avx512) sets.push_back({"avx512", &kAvx512Kernels});
  if (has_bf16) {
    // Intel's dot products are slower than its float32 products of the same values.
    sets.insert(__builtin_cpu_is("intel") ? sets.end() : sets.end() - 1,
                {"avx512_bf16", &kAvx512Kernels, &kAvx512Bf16Kernels});
  }
  if (has_avx2) sets.push_back({"avx2", &kAvx2Kernels});
  sets.push_back({"baseline", &kBaselineKernels});
  return sets;
#elif defined(__aarch64__)
  return {{"neon", &kBaselineKernels}};
#else
  return {{"baseline", &kBaselineKernels}};
#endif
}

}  // namespace onepass::cpu
