// The kernels for any processor, in the instructions that the compiler targets by default: SSE2 on
// x86, and NEON on Arm.
#define ONEPASS_ISA baseline
#define ONEPASS_VECTOR_BITS 128

#include "cpu/kernel/kernels.hpp"

namespace onepass::cpu {

const Kernels kBaselineKernels = baseline::kKernels;

}  // namespace onepass::cpu
