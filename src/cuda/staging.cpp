#include "cuda/staging.hpp"

#include <bit>
#include <cstdint>

namespace onepass::cuda {
namespace {

constexpr int kVectorBytes = 16;

HeadsTensor query_tensor(const Call& call, const HeadsView& view, int dim, DType dtype) {
  const Sequences& rows = call.batch.queries;
  return {view, rows.entries, rows.tokens, call.batch.heads, dim, bytes_of(dtype)};
}

HeadsTensor key_tensor(const Call& call, const HeadsView& view, int dim) {
  const Batch& batch = call.batch;
  HeadsTensor tensor{view,
                     batch.keys.entries,
                     batch.keys.tokens,
                     batch.kv_heads(),
                     dim / values_in(call.key_dtype),
                     bytes_of(call.key_dtype)};
  if (batch.pages) {
    tensor.entries = batch.pages.count;
    tensor.tokens = batch.pages.size;
  }
  return tensor;
}

void copy(Gpu& gpu, CUstream stream, const CopyParams& params) {
  const Launch launch{
      .blocks = 8 * gpu.multiprocessors(), .threads = kCopyThreads, .stream = stream};
  gpu.launch(gpu.kernel({"copy"}, Staging::copy_source), launch, &params);
}

}  // namespace

Staging::Staging(const Call& call, bool cache_in_place, Arena& arena) {
  const auto stage = [&](const HeadsTensor& tensor, bool in_place = false) {
    // An empty tensor is never read, but its tensor map must still be well formed.
    if (tensor.elements() == 0) {
      Arena nowhere(std::bit_cast<void*>(std::uintptr_t{1} << 40));
      return Staged{tensor, dense_like(tensor, nowhere)};
    }
    if (in_place || is_aligned(tensor)) return Staged{tensor, tensor};
    return Staged{tensor, dense_like(tensor, arena), true};
  };
  q = stage(query_tensor(call, call.q, call.head_dim, call.query_dtype));
  if (call.qv.data != nullptr) qv = stage(query_tensor(call, call.qv, call.value_dim, call.dtype));
  k = stage(key_tensor(call, call.k, call.head_dim), cache_in_place);
  v = stage(key_tensor(call, call.v, call.value_dim), cache_in_place);
  out = stage(query_tensor(call, call.out, call.value_dim, call.dtype));
}

bool Staging::is_aligned(const HeadsTensor& tensor) {
  constexpr Offset kMaxStrideBytes = Offset{1} << 40;  // Of a tensor map.
  constexpr Offset kMaxBoxTokens = 256;                // A map's base lies one box before the data.
  const auto fits = [&](Offset elements) {
    return elements >= 0 && elements < kMaxStrideBytes / 2 &&
           elements * tensor.element_bytes % kVectorBytes == 0;
  };
  const HeadsView& view = tensor.view;
  const auto address = std::bit_cast<Offset>(view.data);
  return address % kVectorBytes == 0 && view.dim_stride == 1 && fits(tensor.dim) &&
         fits(view.head_stride) && fits(view.token_stride) && fits(view.batch_stride) &&
         address > kMaxBoxTokens * tensor.element_bytes * view.token_stride;
}

HeadsTensor Staging::dense_like(HeadsTensor tensor, Arena& arena) {
  tensor.dim = round_up(tensor.dim, kVectorBytes / tensor.element_bytes);
  const Offset token_stride = Offset{tensor.heads} * tensor.dim;
  tensor.view = {.data = arena.take(tensor.elements() * tensor.element_bytes),
                 .batch_stride = tensor.tokens * token_stride,
                 .token_stride = token_stride,
                 .head_stride = tensor.dim,
                 .dim_stride = 1};
  return tensor;
}

bool Staging::is_cache_aligned(const Call& call) {
  return is_aligned(key_tensor(call, call.k, call.head_dim)) &&
         is_aligned(key_tensor(call, call.v, call.value_dim));
}

KernelSource Staging::copy_source() {
  return {.name = "copy", .entry = "onepass_copy", .text = "#include \"cuda/kernels/copy.cuh\"\n"};
}

void Staging::copy_inputs(Gpu& gpu, CUstream stream) const {
  for (const Staged* input : {&q, &qv, &k, &v}) input->copy_in(gpu, stream);
}

void Staging::copy_output(Gpu& gpu, CUstream stream) const { out.copy_out(gpu, stream); }

void Staging::Staged::copy_in(Gpu& gpu, CUstream stream) const {
  if (is_copy) copy(gpu, stream, {.to = aligned, .from = callers});
}

void Staging::Staged::copy_out(Gpu& gpu, CUstream stream) const {
  if (is_copy) copy(gpu, stream, {.to = callers, .from = aligned});
}

}  // namespace onepass::cuda
