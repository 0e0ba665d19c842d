// The kernel for x86 processors with AVX-512.
#define ONEPASS_ISA avx512
#define ONEPASS_ISA_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define ONEPASS_VECTOR_BITS 512

#include "cpu/kernel/backward.hpp"
#include "cpu/kernel/tile.hpp"

namespace onepass::cpu {

void forward_avx512(const Call& call, const Tile& tile, const Partials& partials,
                    Scratch& scratch) {
  avx512::forward(call, tile, partials, scratch);
}

const BackwardKernel kBackwardAvx512 = avx512::kBackward;

}  // namespace onepass::cpu
