// The rules that `BackwardProblem` adds to those of its forward call.
#include <algorithm>
#include <optional>
#include <utility>

#include "core/argument.hpp"
#include "core/argument_views.hpp"
#include "core/backward_call.hpp"
#include "core/errors.hpp"

namespace onepass {
namespace {

/// These belong to inference.
void refuse_serving_features(const Problem& problem) {
  const Quantization& scales = problem.quantization;
  const std::pair<const char*, bool> features[] = {
      {"page_table", problem.cache.page_table.has_value()},
      {"batch_indices", problem.cache.batch_indices.has_value()},
      {"left_padding", problem.cache.left_padding.has_value()},
      {"a narrow q", is_narrow(problem.q.dtype)},
      {"a narrow k", problem.k.dtype != problem.q.dtype},
      {"a narrow v", problem.v.dtype != problem.q.dtype},
      {"q_descale", scales.q_descale.has_value()},
      {"k_descale", scales.k_descale.has_value()},
      {"v_descale", scales.v_descale.has_value()},
      {"k_scale", scales.k_scale.has_value()},
      {"v_scale", scales.v_scale.has_value()},
      {"a world_size other than 1", problem.interleave.world_size != 1},
      {"total_seqused_k", problem.interleave.total_seqused_k.has_value()},
      {"qv", problem.qv.has_value()},
      {"max_bias", problem.max_bias != 0},
      {"plan", problem.plan.has_value()},
      {"quantize", problem.quantize},
  };
  for (const auto& [name, is_used] : features) {
    if (is_used) fail(ErrorCode::kUnsupported, "a call with ", name, " has no backward pass");
  }
}

void require_like(const Argument& gradient, const Argument& model) {
  require(gradient.dtype() == model.dtype(), gradient.name(), " must be ", model.dtype(), ", like ",
          model.name(), ", but is ", gradient.dtype());
  require(std::ranges::equal(gradient.shape().sizes, model.shape().sizes), gradient.name(),
          " must have shape ", model.shape(), ", like ", model.name(), ", but has ",
          gradient.shape());
}

class BackwardValidator {
 public:
  explicit BackwardValidator(const BackwardProblem& problem)
      : problem_(problem),
        device_(problem.forward.q.device),
        dq_("dq", problem.dq, device_),
        dk_("dk", problem.dk, device_),
        dv_("dv", problem.dv, device_) {
    if (problem.dsinks) dsinks_.emplace("dsinks", *problem.dsinks, device_);
    if (problem.dbias) dbias_.emplace("dbias", *problem.dbias, device_);
  }

  [[nodiscard]] BackwardCall call(const Call& forward, const Tensor& given_lse) const {
    const Problem& given = problem_.forward;
    const Argument k = input("k", given.k);
    const Argument lse = input("lse", given_lse);
    const Argument dout = input("dout", problem_.dout);
    require_like(dout, input("out", given.out));
    require_like(dq_, input("q", given.q));
    require_like(dk_, k);
    require_like(dv_, input("v", given.v));
    for (const Argument* gradient : {&dq_, &dk_, &dv_}) gradient->require_no_broadcast();
    dk_.require_apart_from(dq_);
    dv_.require_apart_from(dq_);
    dv_.require_apart_from(dk_);
    require_size_in_range(forward, k);

    BackwardCall call{.forward = forward,
                      .dout = heads_view(dout),
                      .dq = heads_view(dq_),
                      .dk = heads_view(dk_),
                      .dv = heads_view(dv_)};
    if (problem_.dlse) {
      const Argument dlse = input("dlse", *problem_.dlse);
      require_like(dlse, lse);
      call.dlse = lse_view(dlse, dout);
    }
    if (dsinks_) call.dsinks = dsinks_view(*dsinks_, forward.batch.heads);
    if (dbias_) call.dbias = dbias_table(*dbias_);
    if (given.bias) static_cast<void>(input("bias", *given.bias));
    require(given.score_function.body.empty() || !given.score_function.derivative.empty(),
            "score_function needs its derivative, for gradients");
    return call;
  }

 private:
  [[nodiscard]] Argument input(const char* name, const Tensor& tensor) const {
    const Argument argument(name, tensor, device_);
    for (const Argument* gradient : {&dq_, &dk_, &dv_}) gradient->require_apart_from(argument);
    if (dsinks_) dsinks_->require_apart_from(argument);
    if (dbias_) dbias_->require_apart_from(argument);
    return argument;
  }

  static void require_size_in_range(const Call& call, const Argument& k) {
    const int widest = greater(call.head_dim, call.value_dim);
    require(widest <= kMaxBackwardHeadDim, "the head size (", widest, ") must be at most ",
            kMaxBackwardHeadDim, " for gradients");
    const Batch& batch = call.batch;
    require(batch.heads > 0 || k.size(axis::kHeads) == 0,
            "q must have heads if k has, for gradients");
    // Work is cut by keys here, so they are bounded as the queries are.
    const Offset tokens = Offset{batch.keys.entries} * batch.keys.tokens;
    require(tokens <= kMaxQueryRows / greater(batch.kv_heads(), 1), "k of shape ", k.shape(),
            " is too large for gradients: tokens x heads must be at most ", kMaxQueryRows);
  }

  [[nodiscard]] HeadsView dsinks_view(const Argument& dsinks, int heads) const {
    const std::optional<Tensor>& sinks = problem_.forward.sinks;
    if (!sinks) fail(ErrorCode::kInvalidArgument, "dsinks needs sinks");
    dsinks.require_dtype(DType::kFloat32);
    dsinks.require_shape({heads}, "(heads)");
    dsinks.require_no_broadcast();
    static_cast<void>(input("sinks", *sinks));
    for (const Argument* gradient : {&dq_, &dk_, &dv_}) dsinks.require_apart_from(*gradient);
    return {.data = dsinks.data(), .head_stride = dsinks.stride(-1)};
  }

  [[nodiscard]] Table dbias_table(const Argument& dbias) const {
    const std::optional<Tensor>& bias = problem_.forward.bias;
    if (!bias) fail(ErrorCode::kInvalidArgument, "dbias needs bias");
    require_like(dbias, input("bias", *bias));
    dbias.require_no_broadcast();
    for (const Argument* gradient : {&dq_, &dk_, &dv_}) dbias.require_apart_from(*gradient);
    return table_of(dbias);
  }

  const BackwardProblem& problem_;
  Device device_;
  Argument dq_;
  Argument dk_;
  Argument dv_;
  std::optional<Argument> dsinks_;
  std::optional<Argument> dbias_;
};

}  // namespace

BackwardCall validate(const BackwardProblem& problem) {
  refuse_serving_features(problem.forward);
  const std::optional<Tensor>& lse = problem.forward.lse;
  if (!lse) fail(ErrorCode::kInvalidArgument, "lse is required for gradients");
  const Call forward = validate(problem.forward);
  return BackwardValidator(problem).call(forward, *lse);
}

}  // namespace onepass
