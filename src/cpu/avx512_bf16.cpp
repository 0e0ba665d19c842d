// The bfloat16 kernels for x86 processors with AVX-512's dot products.
#define ONEPASS_ISA avx512_bf16
#define ONEPASS_ISA_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"
#define ONEPASS_VECTOR_BITS 512
#define ONEPASS_PAIRS

#include "cpu/kernel/kernels.hpp"

namespace onepass::cpu {

const Kernels kAvx512Bf16Kernels = avx512_bf16::kKernels;

}  // namespace onepass::cpu
