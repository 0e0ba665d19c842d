// From a kernel's source to its machine code.
#pragma once

#include <string>

#include "cuda/kernel_source.hpp"

namespace onepass::cuda {

struct CompiledKernel {
  std::string cubin;
  int compiler_major = 0;
  std::string log;  ///< ptxas's report. The disk cache does not keep it.
};

/// Throws `kInternal`, with the compiler's messages, if the source does not compile.
CompiledKernel compile(const KernelSource& source);

/// Everything that `compile` reads, as one text. The compiler's version is left out: learning it
/// means loading NVRTC, and any version's cubin is a right one.
std::string compilation_key(const KernelSource& source);

}  // namespace onepass::cuda
