// The kernel for any processor: the instructions that the compiler targets by default.
#define ONEPASS_ISA baseline
#define ONEPASS_VECTOR_BITS 128

#include "cpu/kernel/backward.hpp"
#include "cpu/kernel/tile.hpp"

namespace onepass::cpu {

void forward_baseline(const Call& call, const Tile& tile, const Partials& partials,
                      Scratch& scratch) {
  baseline::forward(call, tile, partials, scratch);
}

const BackwardKernel kBackwardBaseline = baseline::kBackward;

}  // namespace onepass::cpu
