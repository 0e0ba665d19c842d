// The bfloat16 kernels for x86 processors with AMX.
#define ONEPASS_ISA amx
#define ONEPASS_ISA_FEATURES \
  "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,amx-tile,amx-bf16"
#define ONEPASS_VECTOR_BITS 512
#define ONEPASS_PAIRS
#define ONEPASS_TILES

#include "cpu/kernel/kernels.hpp"

namespace onepass::cpu {

const Kernels kAmxKernels = amx::kKernels;

}  // namespace onepass::cpu
