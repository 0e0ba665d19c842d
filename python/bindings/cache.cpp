#include "cache.hpp"

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "framework.hpp"
#include "onepass/cache.hpp"
#include "values.hpp"

namespace onepass::python {
namespace {

CacheUpdate update_of(Arrays& arrays, const nb::tuple& update) {
  const auto [k, v, k_cache, v_cache, k_descale, v_descale, k_scale, v_scale] = unpack<8>(update);
  return {.k = arrays.view("k", k),
          .v = arrays.view("v", v),
          .k_cache = arrays.view("k_cache", k_cache),
          .v_cache = arrays.view("v_cache", v_cache),
          .k_descale = arrays.view_unless_none("k_descale", k_descale),
          .v_descale = arrays.view_unless_none("v_descale", v_descale),
          .k_scale = arrays.view_unless_none("k_scale", k_scale),
          .v_scale = arrays.view_unless_none("v_scale", v_scale)};
}

/// A contiguous array with the shape and type of `array`, whose view is `tensor`.
nb::object new_like(const Arrays& arrays, nb::handle array, const Tensor& tensor) {
  return arrays.empty(array, std::span(tensor.shape).first(tensor.rank));
}

void write_cache(const Framework& framework, const nb::tuple& update, nb::handle slots) {
  Arrays arrays(framework);
  const WriteProblem problem{.update = update_of(arrays, update),
                             .slots = arrays.view("slots", slots)};
  const Execution execution{.stream = arrays.current_stream(problem.update.k.device)};
  const nb::gil_scoped_release released;
  onepass::write_cache(problem, execution);
}

nb::tuple append(const Framework& framework, const nb::tuple& update, const nb::tuple& others,
                 const nb::tuple& settings) {
  const auto [cache_seqlens, q, cu_seqlens, cu_seqlens_q, page_table, batch_indices, cos, sin,
              positions] = unpack<9>(others);
  const auto [interleaved, fixed_queries, cp_world_size, cp_rank] = unpack<4>(settings);
  Arrays arrays(framework);
  AppendProblem problem{
      .update = update_of(arrays, update),
      .cache_seqlens = arrays.view("cache_seqlens", cache_seqlens),
      .cu_seqlens = arrays.view_unless_none("cu_seqlens", cu_seqlens),
      .page_table = arrays.view_unless_none("page_table", page_table),
      .batch_indices = arrays.view_unless_none("batch_indices", batch_indices),
      .rotary = {.cos = arrays.view_unless_none("rotary_cos", cos),
                 .sin = arrays.view_unless_none("rotary_sin", sin),
                 .interleaved = flag("rotary_interleaved", interleaved),
                 .fixed_queries = flag("rotary_fixed_queries", fixed_queries),
                 .positions = arrays.view_unless_none("rotary_positions", positions)},
      .q = arrays.view_unless_none("q", q),
      .cu_seqlens_q = arrays.view_unless_none("cu_seqlens_q", cu_seqlens_q),
      .world_size = integer_or(1, "cp_world_size", cp_world_size),
      .rank = integer_or(0, "cp_rank", cp_rank)};

  const nb::object seqused_k =
      arrays.empty(update[0], std::array{problem.cache_seqlens.shape[0]}, "int32");
  problem.seqused_k = arrays.view("seqused_k", seqused_k);
  const nb::object turned_q = problem.q ? new_like(arrays, q, *problem.q) : nb::none();
  problem.turned_q = arrays.view_unless_none("turned_q", turned_q);
  const Execution execution{.stream = arrays.current_stream(problem.update.k.device)};
  {
    const nb::gil_scoped_release released;
    onepass::append(problem, execution);
  }
  return nb::make_tuple(seqused_k, turned_q);
}

/// `outs` and `lses` have one length, which is not 0.
nb::tuple merge(const Framework& framework, const nb::tuple& outs, const nb::tuple& lses,
                nb::object out, nb::object lse) {
  Arrays arrays(framework);
  std::vector<AttentionResult> parts;
  parts.reserve(outs.size());
  for (std::size_t part = 0; part < outs.size(); ++part) {
    parts.push_back({.out = arrays.view("each of outs", outs[part]),
                     .lse = arrays.view("each of lses", lses[part])});
  }
  if (out.is_none()) out = new_like(arrays, outs[0], parts.at(0).out);
  if (lse.is_none()) lse = new_like(arrays, lses[0], parts.at(0).lse);
  const AttentionResult merged{.out = arrays.view("out", out), .lse = arrays.view("lse", lse)};
  const Execution execution{.stream = arrays.current_stream(merged.out.device)};
  {
    const nb::gil_scoped_release released;
    onepass::merge(parts, merged, execution);
  }
  return nb::make_tuple(out, lse);
}

}  // namespace

void bind_cache(nb::module_& module) {
  using nb::literals::operator""_a;
  module.def("write_cache", &write_cache, "framework"_a, "update"_a, "slots"_a.none());
  module.def("append", &append, "framework"_a, "update"_a, "arrays"_a, "settings"_a);
  module.def("merge", &merge, "framework"_a, "outs"_a, "lses"_a, "out"_a.none(), "lse"_a.none());
}

}  // namespace onepass::python
