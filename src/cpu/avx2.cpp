// The kernel for x86 processors with AVX2.
#define ONEPASS_ISA avx2
#define ONEPASS_ISA_FEATURES "avx2,fma,f16c"
#define ONEPASS_VECTOR_BITS 256

#include "cpu/kernel/backward.hpp"
#include "cpu/kernel/tile.hpp"

namespace onepass::cpu {

void forward_avx2(const Call& call, const Tile& tile, const Partials& partials, Scratch& scratch) {
  avx2::forward(call, tile, partials, scratch);
}

const BackwardKernel kBackwardAvx2 = avx2::kBackward;

}  // namespace onepass::cpu
