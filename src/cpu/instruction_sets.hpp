// The kernels that were compiled, and which of them this processor can run.
#pragma once

#include <vector>

#include "cpu/backward_kernel.hpp"
#include "cpu/kernel.hpp"

namespace onepass::cpu {

/// One compilation of the folder `kernel`.
struct Kernels {
  ForwardKernel* forward;
  BackwardKernel backward;
};

extern const Kernels kBaselineKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512Bf16Kernels;
extern const Kernels kAmxKernels;

struct InstructionSet {
  const char* name;
  const Kernels* general;             ///< They multiply in float32, and so serve any call.
  const Kernels* bfloat16 = general;  ///< For calls whose q, k and v are all bfloat16.

  [[nodiscard]] const Kernels& kernels_for(const Call& call) const {
    constexpr DType kType = DType::kBFloat16;
    const bool fits =
        call.query_dtype == kType && call.key_dtype == kType && call.value_dtype == kType;
    return fits ? *bfloat16 : *general;
  }
};

/// The fastest first.
[[nodiscard]] std::vector<InstructionSet> supported_instruction_sets();

}  // namespace onepass::cpu
