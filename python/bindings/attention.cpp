#include "attention.hpp"

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "onepass/attention.hpp"
#include "onepass/backward.hpp"

namespace onepass::python {
namespace {

bool flag(const char* name, nb::handle value) {
  bool result = false;
  if (nb::try_cast(value, result)) return result;
  // Anything else that equals True or False, such as 1 or a NumPy bool.
  if (value.equal(nb::bool_(true))) return true;
  if (value.equal(nb::bool_(false))) return false;
  wrong_type(name, "True or False", value);
}

std::int64_t integer_or(std::int64_t absent, const char* name, nb::handle value) {
  if (value.is_none()) return absent;
  if (PyIndex_Check(value.ptr()) == 0) wrong_type(name, "an integer or None", value);
  const Py_ssize_t clipped = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (clipped == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return clipped;
}

std::optional<float> number(const char* name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  double result = 0;
  if (!nb::try_cast(value, result)) wrong_type(name, "a number or None", value);
  return static_cast<float>(result);
}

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

template <std::size_t kCount>
std::array<nb::handle, kCount> unpack(const nb::tuple& tuple) {
  if (tuple.size() != kCount) throw nb::type_error("a tuple of arguments has the wrong length");
  std::array<nb::handle, kCount> items;
  for (std::size_t index = 0; index < kCount; ++index) {
    items[index] = PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(index));
  }
  return items;
}

bool is_contiguous(const Tensor& tensor) {
  std::int64_t elements = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != elements) return false;
    elements *= tensor.shape[axis];
  }
  return true;
}

/// This and `new_lse` run before validation, so they must bear any rank.
nb::object new_out(const Arrays& arrays, nb::handle q, const Problem& problem) {
  Tensor::Extents shape = problem.q.shape;
  const int rank = problem.q.rank;
  if (rank > 0 && problem.v.rank > 0) shape[rank - 1] = problem.v.shape[problem.v.rank - 1];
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

void run_without_gil(const Problem& problem, const Execution& execution) {
  const nb::gil_scoped_release released;
  onepass::attention(problem, execution);
}

/// Few calls need a workspace, and asking would validate every problem twice. So we try without
/// one, which is safe because a refused call writes nothing.
void run(Arrays& arrays, nb::handle q, const Problem& problem) {
  Execution execution{.stream = arrays.current_stream(problem.q.device)};
  std::size_t bytes = 0;
  try {
    run_without_gil(problem, execution);
    return;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInvalidArgument) bytes = workspace_bytes(problem);
    if (bytes == 0) throw;
  }
  const auto floats = static_cast<std::int64_t>((bytes + sizeof(float) - 1) / sizeof(float));
  const nb::object workspace = arrays.empty(q, std::array{floats}, "float32");
  execution.workspace = {static_cast<std::byte*>(arrays.view("workspace", workspace).data), bytes};
  run_without_gil(problem, execution);
}

}  // namespace

nb::object attention(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
                     nb::handle causal, nb::handle align, nb::handle window, nb::handle chunk,
                     nb::handle scale, nb::handle softcap, nb::handle alibi_slopes,
                     nb::handle sinks, nb::handle cu_seqlens_q, nb::handle cu_seqlens_k,
                     nb::handle seqused_q, nb::handle seqused_k, nb::handle out,
                     nb::handle return_lse) {
  Arrays arrays(framework);
  Problem problem{.q = arrays.view("q", q),
                  .k = arrays.view("k", k),
                  .v = arrays.view("v", v),
                  .out = {},
                  .lse = {},
                  .cu_seqlens_q = arrays.view_unless_none("cu_seqlens_q", cu_seqlens_q),
                  .cu_seqlens_k = arrays.view_unless_none("cu_seqlens_k", cu_seqlens_k),
                  .seqused_q = arrays.view_unless_none("seqused_q", seqused_q),
                  .seqused_k = arrays.view_unless_none("seqused_k", seqused_k),
                  .mask = mask_of(causal, align, window, chunk),
                  .scale = number("scale", scale),
                  .softcap = number("softcap", softcap).value_or(0),
                  .alibi_slopes = arrays.view_unless_none("alibi_slopes", alibi_slopes),
                  .sinks = arrays.view_unless_none("sinks", sinks)};

  nb::object result = out.is_none() ? new_out(arrays, q, problem) : nb::borrow(out);
  problem.out = arrays.view("out", result);
  if (flag("return_lse", return_lse)) {
    const nb::object lse = new_lse(arrays, q, problem);
    problem.lse = arrays.view("lse", lse);
    result = nb::make_tuple(result, lse);
  }
  run(arrays, q, problem);
  return result;
}

nb::tuple attention_backward(const Framework& framework, const nb::tuple& inputs,
                             const nb::tuple& lengths, const nb::tuple& settings,
                             const nb::tuple& gradients) {
  const auto [dout, dlse, q, k, v, out, lse, alibi_slopes, sinks] = unpack<9>(inputs);
  const auto [cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k] = unpack<4>(lengths);
  const auto [causal, align, window, chunk, scale, softcap] = unpack<6>(settings);
  const auto [dq, dk, dv] = unpack<3>(gradients);
  Arrays arrays(framework);
  const Problem forward{.q = arrays.view("q", q),
                        .k = arrays.view("k", k),
                        .v = arrays.view("v", v),
                        .out = arrays.view("the forward out", out),
                        .lse = arrays.view("lse", lse),
                        .cu_seqlens_q = arrays.view_unless_none("cu_seqlens_q", cu_seqlens_q),
                        .cu_seqlens_k = arrays.view_unless_none("cu_seqlens_k", cu_seqlens_k),
                        .seqused_q = arrays.view_unless_none("seqused_q", seqused_q),
                        .seqused_k = arrays.view_unless_none("seqused_k", seqused_k),
                        .mask = mask_of(causal, align, window, chunk),
                        .scale = number("scale", scale),
                        .softcap = number("softcap", softcap).value_or(0),
                        .alibi_slopes = arrays.view_unless_none("alibi_slopes", alibi_slopes),
                        .sinks = arrays.view_unless_none("sinks", sinks)};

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

  const std::size_t bytes = backward_workspace_bytes(problem);
  const nb::object workspace =
      arrays.empty(q, std::array{static_cast<std::int64_t>(bytes / sizeof(float) + 1)}, "float32");
  const Execution execution{
      .stream = arrays.current_stream(forward.q.device),
      .workspace = {static_cast<std::byte*>(arrays.view("workspace", workspace).data), bytes}};
  {
    const nb::gil_scoped_release released;
    onepass::attention_backward(problem, execution);
  }
  return nb::tuple(results);
}

}  // namespace onepass::python
