#include "attention.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "framework.hpp"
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

/// One call's inputs, as a problem that has no outputs yet. They come as plain handles, so that one
/// of the wrong type gets an error that names it.
struct Inputs {
  /// `options` has the fields of `Options` in `_options.py`.
  Inputs(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
         const nb::tuple& options)
      : arrays(framework), problem(read(q, k, v, options)) {}

  Arrays arrays;
  Variant variant;
  Execution execution;
  Problem problem;  ///< Last, since reading it fills the others.

 private:
  Problem read(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options);
};

Problem Inputs::read(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options) {
  const auto [sinks, alibi_slopes, qv, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, page_table,
              batch_indices, left_padding, q_descale, k_descale, v_descale, k_scale, v_scale,
              total_seqused_k, plan, window, max_seqlen_q, scale, softcap, causal, align, chunk,
              cp_world_size, cp_rank, batch_invariant, quantize, sm_margin, given_variant] =
      unpack<30>(options);
  Problem result{.q = arrays.view("q", q),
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
                 .max_seqlen_q = arrays.is_array(max_seqlen_q)
                                     ? 0
                                     : integer_or(0, "max_seqlen_q", max_seqlen_q),
                 .plan = arrays.view_unless_none("plan", plan)};
  if (!given_variant.is_none()) variant.add(arrays, nb::borrow<nb::tuple>(given_variant), result);

  const std::int64_t margin = integer_or(0, "sm_margin", sm_margin);
  execution = {.stream = arrays.current_stream(result.q.device),
               .allocator = arrays.workspace_allocator(q, result.q.device),
               .sm_margin = static_cast<int>(std::clamp<std::int64_t>(margin, INT_MIN, INT_MAX))};
  return result;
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

/// Stands for one of up to three results, in calls that look at its shape and type but never at its
/// memory.
Tensor imaginary(Tensor like, int number = 0) {
  static std::array<std::max_align_t, 3> nowhere;
  like.data = &nowhere.at(number);
  std::int64_t elements = 1;
  for (int axis = like.rank - 1; axis >= 0; --axis) {
    like.strides[axis] = elements;
    elements *= like.shape[axis];
  }
  return like;
}

Tensor imaginary_out(const Problem& problem) {
  Tensor out = problem.q;
  if (out.dtype == DType::kFloat8) out.dtype = problem.qv ? problem.qv->dtype : DType::kBFloat16;
  out.shape = out_shape(problem);
  return imaginary(out);
}

/// Results are made before the call is validated. If there is no memory for them, a rule that the
/// call breaks is the better error, since more memory would not help.
auto allocated(const auto& allocate, const auto& validate) {
  try {
    return allocate();
  } catch (const nb::python_error&) {
    validate();
    throw;
  }
}

void put_tokens_first(Problem& problem) {
  for (Tensor* tensor : {&problem.q, &problem.k, &problem.v, &problem.out}) {
    std::swap(tensor->shape[1], tensor->shape[2]);
    std::swap(tensor->strides[1], tensor->strides[2]);
  }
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

nb::object attention(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
                     const nb::tuple& options, nb::handle out, nb::handle return_lse) {
  Inputs inputs(framework, q, k, v, options);
  Arrays& arrays = inputs.arrays;
  Problem& problem = inputs.problem;
  const auto validate = [&] {
    problem.out = imaginary_out(problem);
    if (framework.heads_first) put_tokens_first(problem);
    static_cast<void>(workspace_bytes(problem));
  };
  nb::object result = out.is_none()
                          ? allocated([&] { return new_out(arrays, q, problem); }, validate)
                          : nb::borrow(out);
  problem.out = arrays.view("out", result);
  if (framework.heads_first) put_tokens_first(problem);
  if (flag("return_lse", return_lse)) {
    const nb::object lse = new_lse(arrays, q, problem);
    problem.lse = arrays.view("lse", lse);
    result = nb::make_tuple(result, lse);
  }
  {
    const nb::gil_scoped_release released;
    if (framework.vulkan_device) {
      attention_on({DeviceKind::kVulkan, *framework.vulkan_device}, problem);
    } else {
      onepass::attention(problem, inputs.execution);
    }
  }
  return result;
}

nb::tuple attention_backward(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
                             const nb::tuple& options, const nb::tuple& results,
                             const nb::tuple& gradients) {
  const auto [out, lse, dout, dlse] = unpack<4>(results);
  const auto [dq, dk, dv, dbias] = unpack<4>(gradients);
  Inputs inputs(framework, q, k, v, options);
  Arrays& arrays = inputs.arrays;
  Problem& forward = inputs.problem;
  forward.out = arrays.view("the given out", out);
  forward.lse = arrays.view("the given lse", lse);

  BackwardProblem problem{.forward = forward,
                          .dout = arrays.view("dout", dout),
                          .dlse = arrays.view_unless_none("dlse", dlse),
                          .dq = imaginary(forward.q, 0),
                          .dk = imaginary(forward.k, 1),
                          .dv = imaginary(forward.v, 2)};
  nb::list written;
  const auto gradient = [&](const char* name, nb::handle given, nb::handle array,
                            const Tensor& input, const char* dtype = nullptr) {
    const auto make = [&] {
      return arrays.empty(array, std::span(input.shape).first(input.rank), dtype);
    };
    const auto validate = [&] { static_cast<void>(backward_workspace_bytes(problem)); };
    const nb::object result = given.is_none() ? allocated(make, validate) : nb::borrow(given);
    written.append(result);
    return arrays.view(name, result);
  };
  problem.dq = gradient("dq", dq, q, forward.q);
  problem.dk = gradient("dk", dk, k, forward.k);
  problem.dv = gradient("dv", dv, v, forward.v);
  if (forward.sinks) problem.dsinks = gradient("dsinks", nb::none(), q, *forward.sinks, "float32");
  const bool is_given = arrays.is_array(dbias);
  if (is_given || (!dbias.is_none() && flag("dbias", dbias))) {
    if (!forward.bias) throw nb::value_error("dbias needs bias");
    problem.dbias =
        gradient("dbias", is_given ? dbias : nb::none(), inputs.variant.bias(), *forward.bias);
  }
  {
    const nb::gil_scoped_release released;
    onepass::attention_backward(problem, inputs.execution);
  }
  return nb::tuple(written);
}

nb::object plan(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
                const nb::tuple& options, nb::handle out) {
  Inputs inputs(framework, q, k, v, options);
  Problem& problem = inputs.problem;
  problem.out = imaginary_out(problem);
  nb::object result = out.is_none() ? new_plan(inputs.arrays, q, problem) : nb::borrow(out);
  problem.plan = inputs.arrays.view("out", result);
  {
    const nb::gil_scoped_release released;
    make_plan(problem, inputs.execution);
  }
  return result;
}

nb::object mask_tiles(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
                      const nb::tuple& options, nb::handle out) {
  Inputs inputs(framework, q, k, v, options);
  Problem& problem = inputs.problem;
  problem.out = imaginary_out(problem);
  nb::object result = out.is_none()
                          ? inputs.arrays.empty(q, std::array{mask_tile_words(problem)}, "int32")
                          : nb::borrow(out);
  problem.mask.tiles = inputs.arrays.view("out", result);
  {
    const nb::gil_scoped_release released;
    make_mask_tiles(problem, inputs.execution);
  }
  return result;
}

}  // namespace

void bind_attention(nb::module_& module) {
  using nb::literals::operator""_a;
  const auto define = [&](const char* name, auto function, const auto&... more) {
    module.def(name, function, "framework"_a, "q"_a.none(), "k"_a.none(), "v"_a.none(), "options"_a,
               more...);
  };
  define("attention", &attention, "out"_a = nb::none(), "return_lse"_a.none() = false);
  define("attention_backward", &attention_backward, "results"_a, "gradients"_a);
  define("plan", &plan, "out"_a.none());
  define("mask_tiles", &mask_tiles, "out"_a.none());
  module.def("plan_words", &plan_words, "batch"_a);
}

}  // namespace onepass::python
