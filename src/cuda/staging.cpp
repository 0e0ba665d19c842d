#include "cuda/staging.hpp"

#include <bit>
#include <cstdint>

#include "core/errors.hpp"

namespace onepass::cuda {
namespace {

constexpr int kVectorElements = 8;
constexpr std::uintptr_t kCopyAlignment = 256;
constexpr std::uint64_t kCopyKernelKey = 0;

bool is_aligned(const HeadsTensor& tensor) {
  // A tensor map takes strides under 2^40 bytes. Its base is moved back by up to 256 tokens.
  const auto address = std::bit_cast<std::uintptr_t>(tensor.view.data);
  const auto fits = [](Offset stride) {
    return stride >= 0 && stride < Offset{1} << 39 && stride % kVectorElements == 0;
  };
  const HeadsView& view = tensor.view;
  return address % (kVectorElements * kElementBytes) == 0 && view.dim_stride == 1 &&
         tensor.dim % kVectorElements == 0 && fits(view.head_stride) && fits(view.token_stride) &&
         fits(view.batch_stride) &&
         address > static_cast<std::uintptr_t>(256 * kElementBytes * view.token_stride);
}

HeadsTensor dense_like(HeadsTensor tensor, std::uintptr_t address) {
  tensor.dim = round_up(tensor.dim, kVectorElements);
  const Offset token_stride = Offset{tensor.heads} * tensor.dim;
  tensor.view = {.data = std::bit_cast<void*>(address),
                 .batch_stride = tensor.tokens * token_stride,
                 .token_stride = token_stride,
                 .head_stride = tensor.dim,
                 .dim_stride = 1};
  return tensor;
}

void copy(Gpu& gpu, CUstream stream, const CopyParams& params) {
  const Launch launch{
      .blocks = 8 * gpu.multiprocessors(), .threads = kCopyThreads, .stream = stream};
  gpu.launch(gpu.kernel(kCopyKernelKey, Staging::copy_source), launch, &params);
}

}  // namespace

Staging::Staging(const Call& call, std::uintptr_t workspace) {
  const std::uintptr_t start = round_up(workspace, kCopyAlignment);
  std::uintptr_t end = start;
  const auto stage = [&](const HeadsView& view, const Sequences& rows, int heads, int dim) {
    const HeadsTensor tensor{view, call.entries(rows), rows.tokens, heads, dim};
    // An empty tensor is never read, but its tensor map must still have a valid address.
    if (tensor.elements() == 0) return Staged{tensor, dense_like(tensor, std::uintptr_t{1} << 40)};
    if (is_aligned(tensor)) return Staged{tensor, tensor};
    const HeadsTensor dense = dense_like(tensor, end);
    end += round_up(static_cast<std::uintptr_t>(dense.elements() * kElementBytes), kCopyAlignment);
    return Staged{tensor, dense, true};
  };
  const Batch& batch = call.batch;
  q = stage(call.q, batch.queries, batch.heads, call.head_dim);
  k = stage(call.k, batch.keys, batch.kv_heads(), call.head_dim);
  v = stage(call.v, batch.keys, batch.kv_heads(), call.value_dim);
  out = stage(call.out, batch.queries, batch.heads, call.value_dim);
  if (end != start) bytes_ = end - start + kCopyAlignment;
}

Staging::Staging(const Call& call, std::span<std::byte> workspace)
    : Staging(call, std::bit_cast<std::uintptr_t>(workspace.data())) {
  require(workspace.size() >= bytes_, "workspace has ", workspace.size(), " bytes but needs ",
          bytes_, ", as workspace_bytes() says");
}

std::size_t Staging::workspace_bytes(const Call& call) {
  return Staging(call, std::uintptr_t{0}).bytes_;
}

KernelSource Staging::copy_source() {
  return {.name = "copy",
          .entry = "onepass_copy",
          .architecture = kHopper,
          .text = "#include \"cuda/kernels/sm90/copy.cuh\"\n"};
}

void Staging::copy_inputs(Gpu& gpu, CUstream stream) const {
  for (const Staged* input : {&q, &k, &v}) input->copy_in(gpu, stream);
}

void Staging::copy_output(Gpu& gpu, CUstream stream) const { out.copy_out(gpu, stream); }

void Staging::Staged::copy_in(Gpu& gpu, CUstream stream) const {
  if (is_copy) copy(gpu, stream, {.to = aligned, .from = callers});
}

void Staging::Staged::copy_out(Gpu& gpu, CUstream stream) const {
  if (is_copy) copy(gpu, stream, {.to = callers, .from = aligned});
}

}  // namespace onepass::cuda
