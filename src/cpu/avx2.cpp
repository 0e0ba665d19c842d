// The kernels for x86 processors with AVX2.
#define ONEPASS_ISA avx2
#define ONEPASS_ISA_FEATURES "avx2,fma,f16c"
#define ONEPASS_VECTOR_BITS 256

#include "cpu/kernel/kernels.hpp"

namespace onepass::cpu {

const Kernels kAvx2Kernels = avx2::kKernels;

}  // namespace onepass::cpu
