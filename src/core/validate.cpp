// The rules of `Problem`. This runs on each call, so it allocates only to build an error.
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>

#include "core/argument.hpp"
#include "core/argument_views.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"
#include "core/validate_batch.hpp"
#include "core/validate_variants.hpp"

namespace onepass {
namespace {

using axis::kDims, axis::kHeads;

constexpr int kMaxQuantizedHeadDim = 256;

/// In values, of which an element may hold several.
int head_size(const Argument& tensor) {
  const std::int64_t elements = tensor.size(kDims);
  const int most = kMaxHeadDim / values_in(tensor.dtype());
  require(1 <= elements && elements <= most, tensor.name(), "'s head size (", elements,
          ") must be from 1 to ", most);
  return static_cast<int>(elements) * values_in(tensor.dtype());
}

void require_dtypes(const Argument& q, const Argument& k, const Argument& v, const Argument& out) {
  const auto require_same = [](const Argument& tensor, const Argument& model, const char* rule) {
    require(tensor.dtype() == model.dtype(), tensor.name(), " is ", tensor.dtype(), " but ",
            model.name(), " is ", model.dtype(), ": ", rule);
  };
  constexpr const char* kRule = "q, k, v and out must have one dtype, unless the cache is narrower";
  if (q.dtype() == DType::kFloat8) {
    require_same(k, q, "float8 queries need a float8 cache");
    out.require_float();
  } else {
    q.require_float();
    for (const Argument* cache : {&k, &v}) {
      const DType dtype = cache->dtype();
      const bool widens = q.dtype() == DType::kFloat32 && is_float(dtype);
      if (!is_narrow(dtype) && !is_block(dtype) && !widens) require_same(*cache, q, kRule);
    }
    require_same(out, q, "q and out must have one dtype, unless q is float8");
  }
  if (is_narrow(k.dtype()) || is_narrow(v.dtype())) {
    require_same(v, k, "k and v must have one dtype, if either is float8, int8 or int4");
  }
}

Visibility visibility_of(const Mask& mask, const KeyInterleave& interleave) {
  require_rank_in_world(interleave.rank, interleave.world_size);
  require(interleave.world_size == 1 || interleave.total_seqused_k.has_value(),
          "total_seqused_k is needed, since world_size (", interleave.world_size, ") is above 1");
  require(mask.chunk >= 0, "chunk (", mask.chunk, ") must not be negative");
  require(mask.alignment == Alignment::kBottomRight || mask.alignment == Alignment::kTopLeft,
          "alignment must be bottom-right or top-left");
  // No sequence is longer than kMaxTokens, even over all ranks, so larger sizes all mean the same.
  const auto bounded = [](std::int64_t size) {
    return size < 0 || size > kMaxTokens ? Visibility::kUnbounded : static_cast<int>(size);
  };
  return {.left = bounded(mask.window_left),
          .right = mask.causal ? 0 : bounded(mask.window_right),
          .chunk = bounded(mask.chunk),
          .top_left = mask.alignment == Alignment::kTopLeft,
          .world_size = static_cast<int>(interleave.world_size),
          .rank = static_cast<int>(interleave.rank)};
}

/// Groups are found from the page table and the lengths alone. They assume that sequence `i` reads
/// row `i` from its start, and that a query sees every key before its sequence's first query.
bool may_share_prefixes(const Call& call) {
  const Sequences& keys = call.batch.keys;
  const Visibility& mask = call.visibility;
  return call.batch.pages && !keys.batch_indices && !keys.left_padding && !call.batch.total_keys &&
         mask.left == Visibility::kUnbounded && mask.chunk == 0 && !mask.top_left &&
         !call.batch_invariant;
}

void require_fast_mode(const Call& call) {
  require_quantizable({.dtype = call.query_dtype,
                       .head_dim = call.head_dim,
                       .value_dim = call.value_dim,
                       .cache_dtype = call.key_dtype,
                       .latent = call.qv.data != nullptr,
                       .batch_invariant = call.batch_invariant});
  if (call.device.kind != DeviceKind::kCuda) {
    fail(ErrorCode::kUnsupported, "quantize needs a Hopper GPU: no other device has the fast mode");
  }
}

class Validator {
 public:
  explicit Validator(const Problem& problem)
      : problem_(problem),
        device_(device_of("q", problem.q)),
        out_("out", problem.out, device_),
        lse_(optional_argument("lse", problem.lse)),
        plan_(optional_argument("plan", problem.plan)),
        input_{.device = device_,
               .outputs = {&out_, lse_ ? &*lse_ : nullptr, plan_ ? &*plan_ : nullptr}},
        q_(input_("q", problem.q)),
        k_(input_("k", problem.k)),
        v_(input_("v", problem.v)) {}

  [[nodiscard]] Call call() const {
    require_dtypes(q_, k_, v_, out_);
    const Visibility visibility = visibility_of(problem_.mask, problem_.interleave);
    const Batch batch = validate_batch(problem_, input_, q_, k_, visibility);
    const int head_dim = head_size(q_);
    require(head_size(k_) == head_dim, "k's head size (", head_size(k_), ") must equal q's (",
            head_dim, ")", k_.dtype() == DType::kInt4Pair ? ": each byte holds two values" : "",
            is_block(k_.dtype()) ? ": each block holds 32 values" : "");
    require_rows_of(v_, k_, v_.size(kDims), "k's but for the head size");
    const int value_dim = head_size(v_);
    require_rows_of(out_, q_, value_dim, "q's with v's head size");
    out_.require_no_broadcast();
    require(problem_.max_seqlen_q >= 0, "max_seqlen_q (", problem_.max_seqlen_q,
            ") must not be negative");

    Call call{.device = device_,
              .dtype = out_.dtype(),
              .query_dtype = q_.dtype(),
              .key_dtype = k_.dtype(),
              .value_dtype = v_.dtype(),
              .head_dim = head_dim,
              .value_dim = value_dim,
              .batch = batch,
              .visibility = visibility,
              .scores = score_options(batch, problem_.qv ? head_dim + value_dim : head_dim),
              .scales = scales(batch),
              .q = heads_view(q_),
              .k = heads_view(k_),
              .v = heads_view(v_),
              .out = heads_view(out_),
              .lse = lse_ ? lse_view(*lse_) : HeadsView{},
              .qv = problem_.qv ? qv_view(input_("qv", *problem_.qv)) : HeadsView{},
              .batch_invariant = problem_.batch_invariant,
              .quantize = problem_.quantize,
              .max_seqlen_q = static_cast<int>(lesser<Offset>(problem_.max_seqlen_q, kMaxTokens))};
    add_variants(call, problem_, input_);
    if (call.quantize) require_fast_mode(call);
    if (plan_) {
      call.plan = plan_words(*plan_, batch.size);
      call.may_share_prefixes = may_share_prefixes(call);
    }
    return call;
  }

 private:
  [[nodiscard]] std::optional<Argument> optional_argument(
      const char* name, const std::optional<Tensor>& tensor) const {
    return tensor ? std::optional(Argument(name, *tensor, device_)) : std::nullopt;
  }

  [[nodiscard]] ScoreOptions score_options(const Batch& batch, int product_dims) const {
    ScoreOptions options{
        .scale = problem_.scale.value_or(static_cast<float>(1 / std::sqrt(product_dims))),
        .softcap = problem_.softcap};
    require(std::isfinite(options.scale), "scale (", options.scale, ") must be finite");
    require(std::isfinite(options.softcap) && options.softcap >= 0, "softcap (", options.softcap,
            ") must be finite and not negative");
    if (problem_.alibi_slopes) {
      const Argument slopes = input_("alibi_slopes", *problem_.alibi_slopes);
      if (slopes.rank() == 2) {
        slopes.require_shape({batch.size, batch.heads}, "(batch, heads)");
      } else {
        slopes.require_shape({batch.heads}, "(heads), or else (batch, heads)");
      }
      options.alibi_slopes = per_head_view(slopes);
    }
    if (problem_.sinks) {
      const Argument sinks = input_("sinks", *problem_.sinks);
      sinks.require_shape({batch.heads}, "(heads)");
      options.sinks = per_head_view(sinks);
    }
    return options;
  }

  [[nodiscard]] Scales scales(const Batch& batch) const {
    const Quantization& given = problem_.quantization;
    return {.q_descale = descale_view("q_descale", given.q_descale, q_, batch),
            .k_descale = descale_view("k_descale", given.k_descale, k_, batch),
            .v_descale = descale_view("v_descale", given.v_descale, v_, batch),
            .k_scale = scale_view("k_scale", given.k_scale, k_),
            .v_scale = scale_view("v_scale", given.v_scale, v_)};
  }

  [[nodiscard]] PerHeadView descale_view(const char* name, const std::optional<Tensor>& tensor,
                                         const Argument& rows, const Batch& batch) const {
    if (!tensor) return {};
    require(rows.dtype() == DType::kFloat8, name, " is only for float8 tensors, but ", rows.name(),
            " is ", rows.dtype());
    const Argument descale = input_(name, *tensor);
    descale.require_dtype(DType::kFloat32);
    descale.require_shape({batch.size, k_.size(kHeads)}, "(batch, kv_heads)");
    return per_head_view(descale);
  }

  [[nodiscard]] HeadsView scale_view(const char* name, const std::optional<Tensor>& tensor,
                                     const Argument& rows) const {
    if (!tensor) return onepass::scale_view(name, nullptr, rows);
    const Argument scale = input_(name, *tensor);
    return onepass::scale_view(name, &scale, rows);
  }

  [[nodiscard]] HeadsView qv_view(const Argument& qv) const {
    require(qv.dtype() == out_.dtype(), "qv is ", qv.dtype(), " but out is ", out_.dtype(),
            ": they must have one dtype");
    require_rows_of(qv, q_, out_.size(kDims), "q's with v's head size");
    return heads_view(qv);
  }

  [[nodiscard]] HeadsView lse_view(const Argument& lse) const {
    const HeadsView view = onepass::lse_view(lse, q_);
    lse.require_no_broadcast();
    lse.require_apart_from(out_);
    return view;
  }

  [[nodiscard]] int* plan_words(const Argument& plan, int sequences) const {
    plan.require_dtype(DType::kInt32);
    plan.require_shape({Call::plan_words(sequences)}, "(plan_words(batch))");
    require(plan.stride(-1) == 1, "plan must be dense, but has stride ", plan.stride(-1));
    require(std::bit_cast<std::uintptr_t>(plan.data()) % kPlanAlignment == 0,
            "plan's address must be a multiple of ", kPlanAlignment, " bytes");
    plan.require_apart_from(out_);
    if (lse_) plan.require_apart_from(*lse_);
    return static_cast<int*>(plan.data());
  }

  const Problem& problem_;
  Device device_;
  Argument out_;
  std::optional<Argument> lse_;
  std::optional<Argument> plan_;
  Inputs input_;
  Argument q_;
  Argument k_;
  Argument v_;
};

}  // namespace

void require_quantizable(const LayerKind& layer) {
  require(layer.dtype == DType::kFloat16 || layer.dtype == DType::kBFloat16,
          "quantize needs q in float16 or bfloat16, but it is ", layer.dtype);
  const DType cache = layer.cache_dtype.value_or(layer.dtype);
  require(cache == layer.dtype, "quantize needs k and v in ", layer.dtype, ", but they are ",
          cache);
  require(!layer.latent, "quantize cannot be used with qv");
  const int head_size = greater(layer.head_dim, layer.value_dim);
  require(head_size <= kMaxQuantizedHeadDim, "quantize needs head sizes of at most ",
          kMaxQuantizedHeadDim, ", not ", head_size);
  require(!layer.batch_invariant,
          "quantize cannot be used with batch_invariant: its scales depend on neighbouring keys");
}

Call validate(const Problem& problem) { return Validator(problem).call(); }

}  // namespace onepass
