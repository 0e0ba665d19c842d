#include "attention.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "onepass/attention.hpp"
#include "onepass/backward.hpp"
#include "onepass/plan.hpp"
#include "values.hpp"
#include "variant.hpp"

namespace onepass::python {
namespace {

Alignment alignment_of(nb::handle align) {
  const auto is = [&](const char* text) {
    return nb::isinstance<nb::str>(align) &&
           PyUnicode_CompareWithASCIIString(align.ptr(), text) == 0;
  };
  if (is("bottom_right")) return Alignment::kBottomRight;
  if (is("top_left")) return Alignment::kTopLeft;
  throw nb::value_error(
      nb::str("align must be 'bottom_right' or 'top_left', not {!r}").format(align).c_str());
}

Mask mask_of(nb::handle causal, nb::handle align, nb::handle window, nb::handle chunk) {
  Mask mask{.causal = flag("causal", causal),
            .chunk = integer_or(0, "chunk", chunk),
            .alignment = alignment_of(align)};
  if (window.is_none()) return mask;
  if (!(nb::isinstance<nb::tuple>(window) || nb::isinstance<nb::list>(window)) ||
      nb::len(window) != 2) {
    wrong_type("window", "a pair (left, right)", window);
  }
  mask.window_left = integer_or(-1, "window[0]", window[0]);
  mask.window_right = integer_or(-1, "window[1]", window[1]);
  return mask;
}

/// It has no outputs yet.
Problem problem_of(Arrays& arrays, nb::handle q, nb::handle k, nb::handle v, nb::handle qv,
                   nb::handle alibi_slopes, nb::handle sinks, const nb::tuple& metadata,
                   const nb::tuple& settings) {
  const auto [cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, page_table, batch_indices,
              left_padding, q_descale, k_descale, v_descale, k_scale, v_scale, total_seqused_k,
              prefix_plan] = unpack<14>(metadata);
  const auto [causal, align, window, chunk, scale, softcap, sm_margin, cp_world_size, cp_rank,
              batch_invariant, quantize, max_seqlen_q] = unpack<12>(settings);
  return {.q = arrays.view("q", q),
          .k = arrays.view("k", k),
          .v = arrays.view("v", v),
          .out = {},
          .lse = {},
          .cu_seqlens_q = arrays.view_unless_none("cu_seqlens_q", cu_seqlens_q),
          .cu_seqlens_k = arrays.view_unless_none("cu_seqlens_k", cu_seqlens_k),
          .seqused_q = arrays.view_unless_none("seqused_q", seqused_q),
          .seqused_k = arrays.view_unless_none("seqused_k", seqused_k),
          .cache = {.page_table = arrays.view_unless_none("page_table", page_table),
                    .batch_indices = arrays.view_unless_none("batch_indices", batch_indices),
                    .left_padding = arrays.view_unless_none("left_padding", left_padding)},
          .quantization = {.q_descale = arrays.view_unless_none("q_descale", q_descale),
                           .k_descale = arrays.view_unless_none("k_descale", k_descale),
                           .v_descale = arrays.view_unless_none("v_descale", v_descale),
                           .k_scale = arrays.view_unless_none("k_scale", k_scale),
                           .v_scale = arrays.view_unless_none("v_scale", v_scale)},
          .interleave = {.world_size = integer_or(1, "cp_world_size", cp_world_size),
                         .rank = integer_or(0, "cp_rank", cp_rank),
                         .total_seqused_k =
                             arrays.view_unless_none("total_seqused_k", total_seqused_k)},
          .qv = arrays.view_unless_none("qv", qv),
          .mask = mask_of(causal, align, window, chunk),
          .scale = number("scale", scale),
          .softcap = number("softcap", softcap).value_or(0),
          .alibi_slopes = arrays.view_unless_none("alibi_slopes", alibi_slopes),
          .sinks = arrays.view_unless_none("sinks", sinks),
          .batch_invariant = flag("batch_invariant", batch_invariant),
          .quantize = flag("quantize", quantize),
          // Reading a tensor would wait for the GPU, which costs more than the hint saves.
          .max_seqlen_q =
              arrays.is_array(max_seqlen_q) ? 0 : integer_or(0, "max_seqlen_q", max_seqlen_q),
          .plan = arrays.view_unless_none("plan", prefix_plan)};
}

bool is_contiguous(const Tensor& tensor) {
  std::int64_t elements = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != elements) return false;
    elements *= tensor.shape[axis];
  }
  return true;
}

// The next functions run before validation, so they must bear any rank.

Tensor::Extents out_shape(const Problem& problem) {
  Tensor::Extents shape = problem.q.shape;
  if (problem.q.rank > 0 && problem.v.rank > 0) {
    shape[problem.q.rank - 1] = problem.v.shape[problem.v.rank - 1] * values_in(problem.v.dtype);
  }
  return shape;
}

/// Stands for the result in calls that look at its shape and type, but never at its memory.
Tensor imaginary_out(const Problem& problem) {
  static std::max_align_t nowhere;
  Tensor out = problem.q;
  out.data = &nowhere;
  if (out.dtype == DType::kFloat8) out.dtype = problem.qv ? problem.qv->dtype : DType::kBFloat16;
  out.shape = out_shape(problem);
  std::int64_t elements = 1;
  for (int axis = out.rank - 1; axis >= 0; --axis) {
    out.strides[axis] = elements;
    elements *= out.shape[axis];
  }
  return out;
}

nb::object new_plan(const Arrays& arrays, nb::handle q, const Problem& problem) {
  const std::int64_t batch =
      problem.cu_seqlens_q ? problem.cu_seqlens_q->shape[0] - 1 : problem.q.shape[0];
  return arrays.empty(q, std::array{plan_words(std::max<std::int64_t>(batch, 0))}, "int32");
}

nb::object new_out(const Arrays& arrays, nb::handle q, const Problem& problem) {
  const Tensor::Extents shape = out_shape(problem);
  const int rank = problem.q.rank;
  if (problem.q.dtype == DType::kFloat8) {
    return arrays.empty(q, std::span(shape).first(rank), "bfloat16");
  }
  // Frameworks parse no shape for `empty_like`, which halves its cost.
  if (shape == problem.q.shape && is_contiguous(problem.q)) return arrays.empty_like(q);
  return arrays.empty(q, std::span(shape).first(rank));
}

nb::object new_lse(const Arrays& arrays, nb::handle q, const Problem& problem) {
  const Tensor::Extents& shape = problem.q.shape;
  if (problem.q.rank == 4) {
    return arrays.empty(q, std::array{shape[0], shape[2], shape[1]}, "float32");
  }
  return arrays.empty(q, std::array{shape[1], shape[0]}, "float32");
}

Execution execution_of(Arrays& arrays, nb::handle q, Device device, const nb::tuple& settings) {
  constexpr int kMarginSetting = 6;
  const std::int64_t margin = integer_or(0, "sm_margin", settings[kMarginSetting]);
  return {.stream = arrays.current_stream(device),
          .allocator = arrays.workspace_allocator(q, device),
          .sm_margin = static_cast<int>(std::clamp<std::int64_t>(margin, INT_MIN, INT_MAX))};
}

}  // namespace

nb::object attention(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
                     nb::handle qv, nb::handle alibi_slopes, nb::handle sinks,
                     const nb::tuple& metadata, const nb::tuple& settings, nb::handle variant,
                     nb::handle out, nb::handle return_lse) {
  Arrays arrays(framework);
  Problem problem = problem_of(arrays, q, k, v, qv, alibi_slopes, sinks, metadata, settings);
  const Variant held(arrays, variant, problem);
  nb::object result = out.is_none() ? new_out(arrays, q, problem) : nb::borrow(out);
  problem.out = arrays.view("out", result);
  if (framework.heads_first) {
    for (Tensor* tensor : {&problem.q, &problem.k, &problem.v, &problem.out}) {
      std::swap(tensor->shape[1], tensor->shape[2]);
      std::swap(tensor->strides[1], tensor->strides[2]);
    }
  }
  if (flag("return_lse", return_lse)) {
    const nb::object lse = new_lse(arrays, q, problem);
    problem.lse = arrays.view("lse", lse);
    result = nb::make_tuple(result, lse);
  }
  const Execution execution = execution_of(arrays, q, problem.q.device, settings);
  {
    const nb::gil_scoped_release released;
    if (const auto index = arrays.vulkan_device()) {
      attention_on({DeviceKind::kVulkan, *index}, problem);
    } else {
      onepass::attention(problem, execution);
    }
  }
  return result;
}

nb::tuple attention_backward(const Framework& framework, const nb::tuple& inputs,
                             const nb::tuple& lengths, const nb::tuple& settings,
                             nb::handle variant, const nb::tuple& gradients) {
  const auto [dout, dlse, q, k, v, out, lse, alibi_slopes, sinks] = unpack<9>(inputs);
  const auto [cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k] = unpack<4>(lengths);
  const auto [causal, align, window, chunk, scale, softcap, sm_margin] = unpack<7>(settings);
  const auto [dq, dk, dv, dbias] = unpack<4>(gradients);
  Arrays arrays(framework);
  Problem forward{.q = arrays.view("q", q),
                  .k = arrays.view("k", k),
                  .v = arrays.view("v", v),
                  .out = arrays.view("the given out", out),
                  .lse = arrays.view("the given lse", lse),
                  .cu_seqlens_q = arrays.view_unless_none("cu_seqlens_q", cu_seqlens_q),
                  .cu_seqlens_k = arrays.view_unless_none("cu_seqlens_k", cu_seqlens_k),
                  .seqused_q = arrays.view_unless_none("seqused_q", seqused_q),
                  .seqused_k = arrays.view_unless_none("seqused_k", seqused_k),
                  .mask = mask_of(causal, align, window, chunk),
                  .scale = number("scale", scale),
                  .softcap = number("softcap", softcap).value_or(0),
                  .alibi_slopes = arrays.view_unless_none("alibi_slopes", alibi_slopes),
                  .sinks = arrays.view_unless_none("sinks", sinks)};
  const Variant held(arrays, variant, forward);

  nb::list results;
  const auto gradient = [&](const char* name, nb::handle given, nb::handle array,
                            const Tensor& input, const char* dtype = nullptr) {
    const nb::object result =
        given.is_none() ? arrays.empty(array, std::span(input.shape).first(input.rank), dtype)
                        : nb::borrow(given);
    results.append(result);
    return arrays.view(name, result);
  };
  BackwardProblem problem{.forward = forward,
                          .dout = arrays.view("dout", dout),
                          .dlse = arrays.view_unless_none("dlse", dlse),
                          .dq = gradient("dq", dq, q, forward.q),
                          .dk = gradient("dk", dk, k, forward.k),
                          .dv = gradient("dv", dv, v, forward.v)};
  if (forward.sinks) problem.dsinks = gradient("dsinks", nb::none(), q, *forward.sinks, "float32");
  const bool is_given = arrays.is_array(dbias);
  if (is_given || (!dbias.is_none() && flag("dbias", dbias))) {
    if (!forward.bias) throw nb::value_error("dbias needs bias");
    problem.dbias =
        gradient("dbias", is_given ? dbias : nb::none(), Variant::bias_of(variant), *forward.bias);
  }

  const Execution execution = execution_of(arrays, q, forward.q.device, settings);
  {
    const nb::gil_scoped_release released;
    onepass::attention_backward(problem, execution);
  }
  return nb::tuple(results);
}

nb::object plan(const Framework& framework, nb::handle q, nb::handle k, nb::handle v, nb::handle qv,
                nb::handle alibi_slopes, nb::handle sinks, const nb::tuple& metadata,
                const nb::tuple& settings, nb::handle out) {
  Arrays arrays(framework);
  Problem problem = problem_of(arrays, q, k, v, qv, alibi_slopes, sinks, metadata, settings);
  problem.out = imaginary_out(problem);
  nb::object result = out.is_none() ? new_plan(arrays, q, problem) : nb::borrow(out);
  problem.plan = arrays.view("out", result);
  const Execution execution = execution_of(arrays, q, problem.q.device, settings);
  {
    const nb::gil_scoped_release released;
    make_plan(problem, execution);
  }
  return result;
}

nb::object mask_tiles(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
                      nb::handle qv, const nb::tuple& metadata, const nb::tuple& settings,
                      nb::handle variant) {
  Arrays arrays(framework);
  Problem problem = problem_of(arrays, q, k, v, qv, nb::none(), nb::none(), metadata, settings);
  const Variant held(arrays, variant, problem);
  problem.out = imaginary_out(problem);
  nb::object result = problem.mask.tiles
                          ? Variant::tiles_of(variant)
                          : arrays.empty(q, std::array{mask_tile_words(problem)}, "int32");
  problem.mask.tiles = arrays.view("tiles", result);
  const Execution execution = execution_of(arrays, q, problem.q.device, settings);
  {
    const nb::gil_scoped_release released;
    make_mask_tiles(problem, execution);
  }
  return result;
}

}  // namespace onepass::python
