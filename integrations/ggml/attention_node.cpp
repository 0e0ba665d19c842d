#include "attention_node.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <string_view>
#include <utility>

#include "core/call.hpp"
#include "core/errors.hpp"

namespace onepass::ggml {
namespace {

constexpr std::string_view kPinnedVersion = "1.0.0";

// The places in `ggml_tensor::src` and `ggml_tensor::op_params`.
enum Source : int { kQ, kK, kV, kMask, kSinks, kKvRows, kSources };
// Sums are float32 whatever the precision, and the bound on the keys seen is only a hint.
enum Parameter : int { kScale, kMaxBias, kSoftcap, kPrecision, kMostKeysSeen, kParameters };

template <typename... Parts>
void decline_unless(bool condition, const Parts&... reason) {
  if (!condition) fail(ErrorCode::kUnsupported, reason...);
}

DType dtype_of(const char* name, ggml_type type) {
  using enum DType;
  constexpr std::pair<ggml_type, DType> kTypes[] = {
      {GGML_TYPE_F32, kFloat32}, {GGML_TYPE_F16, kFloat16}, {GGML_TYPE_BF16, kBFloat16},
      {GGML_TYPE_Q8_0, kQ8_0},   {GGML_TYPE_Q4_0, kQ4_0},   {GGML_TYPE_Q4_1, kQ4_1},
      {GGML_TYPE_Q5_0, kQ5_0},   {GGML_TYPE_Q5_1, kQ5_1},   {GGML_TYPE_IQ4_NL, kIq4Nl}};
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  fail(ErrorCode::kUnsupported, name, " is ", ggml_type_name(type));
}

/// ggml's q, k and v have their heads before their tokens.
Tensor tokens_first(Tensor tensor) {
  std::swap(tensor.shape[1], tensor.shape[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  return tensor;
}

/// Part of each row, counted in values.
Tensor columns_of(Tensor rows, std::int64_t first, std::int64_t count) {
  const std::int64_t bytes = first / values_in(rows.dtype) * rows.strides[3] * bytes_of(rows.dtype);
  rows.data = static_cast<std::byte*>(rows.data) + bytes;
  rows.shape[3] = count / values_in(rows.dtype);
  return rows;
}

}  // namespace

void require_pinned_ggml() {
  const bool numbers_agree =
      std::string_view(ggml_op_name(GGML_OP_FLASH_ATTN_EXT)) == "FLASH_ATTN_EXT" &&
      std::string_view(ggml_op_name(GGML_OP_CUSTOM)) == "CUSTOM";
  decline_unless(ggml_version() == kPinnedVersion, "this is ggml ", ggml_version(),
                 ", but onepass serves only ggml ", kPinnedVersion);
  decline_unless(numbers_agree,
                 "this ggml numbers its ops unlike the source that onepass was built with");
}

AttentionNode::AttentionNode(const ggml_tensor& node, Placement placement)
    : placement_(std::move(placement)) {
  const auto is_set = [](auto entry) { return static_cast<bool>(entry); };
  decline_unless(std::ranges::none_of(std::span(node.src).subspan(kSources), is_set) &&
                     std::ranges::none_of(std::span(node.op_params).subspan(kParameters), is_set),
                 "the node has a source or a parameter that onepass does not know");
  const auto parameter = [&](Parameter which) {
    return std::bit_cast<float>(node.op_params[which]);
  };

  problem_.q = tokens_first(view_of("q", *node.src[kQ]));
  problem_.k = tokens_first(view_of("k", *node.src[kK]));
  problem_.v = tokens_first(view_of("v", *node.src[kV]));
  problem_.out = view_of("the result", node);
  problem_.scale = parameter(kScale);
  problem_.softcap = std::abs(parameter(kSoftcap));
  if (const ggml_tensor* mask = node.src[kMask]) {
    problem_.bias = view_of("the mask", *mask);
    problem_.max_bias = std::max(parameter(kMaxBias), 0.0F);
  }
  if (const ggml_tensor* sinks = node.src[kSinks]) {
    const Tensor row = view_of("sinks", *sinks);
    problem_.sinks = {row.data, row.dtype, row.device, 1, {row.shape[3]}, {row.strides[3]}};
  }
  if (node.src[kK]->ne[0] > kMaxHeadDim) split_latent_head(*node.src[kK], *node.src[kV]);
  if (const ggml_tensor* kv_rows = node.src[kKvRows]) page_by(*kv_rows);
}

/// ggml lists the fastest axis first, and counts its strides in bytes.
Tensor AttentionNode::view_of(const char* name, const ggml_tensor& tensor) const {
  Tensor view{.data = placement_.address_of(tensor),
              .dtype = dtype_of(name, tensor.type),
              .device = placement_.device,
              .rank = GGML_MAX_DIMS};
  const int bytes = bytes_of(view.dtype);
  for (int axis = 0; axis < GGML_MAX_DIMS; ++axis) {
    const auto stride = static_cast<std::int64_t>(tensor.nb[axis]);
    decline_unless(stride % bytes == 0, name, "'s strides are not whole elements");
    view.shape[3 - axis] = axis == 0 ? tensor.ne[0] / values_in(view.dtype) : tensor.ne[axis];
    view.strides[3 - axis] = stride / bytes;
  }
  return view;
}

/// In latent attention, v is the start of k. That part of each query is then our qv.
void AttentionNode::split_latent_head(const ggml_tensor& k, const ggml_tensor& v) {
  const bool is_latent = problem_.v.data == problem_.k.data && v.type == k.type &&
                         problem_.v.strides == problem_.k.strides;
  decline_unless(is_latent, "the head size is above ", kMaxHeadDim, ", and v is not a view of k");
  const std::int64_t latent = v.ne[0];
  problem_.qv = columns_of(problem_.q, 0, latent);
  problem_.q = columns_of(problem_.q, latent, k.ne[0] - latent);
  problem_.k = columns_of(problem_.k, latent, k.ne[0] - latent);
}

/// Each sequence picks its keys from one cache, which is a page table with pages of one token.
void AttentionNode::page_by(const ggml_tensor& kv_rows) {
  decline_unless(placement_.device == Device{}, "kv_rows is served only on the CPU");
  const auto* rows = static_cast<const std::int32_t*>(kv_rows.data);
  page_table_.assign(rows, rows + ggml_nelements(&kv_rows));
  // Negative rows are padding. The mask hides them, so whichever row stands in is never read.
  for (std::int32_t& row : page_table_) row = std::max(row, 0);
  keys_ = static_cast<std::int32_t>(kv_rows.ne[0]);
  const std::int64_t sequences = kv_rows.ne[1];
  problem_.cache.page_table = {page_table_.data(), DType::kInt32, {}, 2,
                               {sequences, keys_}, {keys_, 1}};
  problem_.seqused_k = {&keys_, DType::kInt32, {}, 1, {sequences}, {0}};
  for (Tensor* cache : {&problem_.k, &problem_.v}) {
    std::swap(cache->shape[0], cache->shape[1]);
    std::swap(cache->strides[0], cache->strides[1]);
  }
}

}  // namespace onepass::ggml
