#include "cuda/bias_gradient.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "cuda/variant.hpp"

namespace onepass::cuda {
namespace {

KernelSource plain_source() {
  return {.name = "backward, sums",
          .entry = "onepass_bias_sum",
          .text = "#include \"cuda/kernels/bias_sum.cuh\"\n"};
}

void launch_sums(Gpu& gpu, CUstream stream, const BiasSumParams& params) {
  if (!params.sums) return;
  const LayerKind layer{.bias_dtype = params.sums.dtype};
  gpu.launch(variant_kernel(gpu, {"bias sums"}, layer, plain_source),
             {.blocks = 16 * gpu.multiprocessors(), .threads = kBiasSumThreads, .stream = stream},
             &params);
}

}  // namespace

KernelSource BiasTerms::source(DType dtype) {
  return with_variant(plain_source(), {.bias_dtype = dtype});
}

BiasTerms::BiasTerms(const BackwardCall& call, Arena& arena)
    : gradient_(call.dbias), terms_(call.dbias) {
  if (!gradient_) return;
  const Batch& batch = call.forward.batch;
  const int whole[] = {batch.size, batch.heads, batch.queries.tokens, batch.keys.tokens};
  for (int axis = 0; axis < Table::kRank; ++axis) {
    if (terms_.sizes[axis] == 1) terms_.sizes[axis] = whole[axis];
  }
  if (std::ranges::equal(terms_.sizes, gradient_.sizes)) return;

  Offset bytes = bytes_of(terms_.dtype);
  for (int axis = Table::kRank - 1; axis >= 0; --axis) {
    terms_.byte_strides[axis] = bytes;
    require(!__builtin_mul_overflow(bytes, terms_.sizes[axis], &bytes),
            "dbias is too large: batch x heads x queries x keys must fit in memory");
  }
  terms_.data = bytes == 0 ? nullptr : arena.take<char>(bytes);
}

void BiasTerms::clear(Gpu& gpu, CUstream stream) const {
  launch_sums(gpu, stream, {.sums = terms_});
}

void BiasTerms::sum(Gpu& gpu, CUstream stream) const {
  if (terms_.data != gradient_.data) launch_sums(gpu, stream, {gradient_, terms_});
}

}  // namespace onepass::cuda
