// The kernels for x86 processors with AVX-512.
#define ONEPASS_ISA avx512
#define ONEPASS_ISA_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define ONEPASS_VECTOR_BITS 512

#include "cpu/kernel/kernels.hpp"

namespace onepass::cpu {

const Kernels kAvx512Kernels = avx512::kKernels;

}  // namespace onepass::cpu
