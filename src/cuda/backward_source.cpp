#include "cuda/backward_source.hpp"

#include <array>
#include <set>
#include <string>

#include "core/errors.hpp"
#include "cuda/backward_tiling.hpp"
#include "cuda/kernel_text.hpp"

namespace onepass::cuda {
namespace {

auto fields_of(const BackwardConfig& config) {
  return std::to_array<Field>({{"dtype", config.dtype},
                               {"head_dim", config.head_dim},
                               {"value_dim", config.value_dim},
                               {"softcap", config.softcap},
                               {"alibi", config.alibi},
                               {"score_function", config.score_function},
                               {"bias_gradient", config.bias_gradient},
                               {"sums_dv", config.sums_dv},
                               {"sums_dk", config.sums_dk},
                               {"sums_dq", config.sums_dq},
                               {"query_rows", config.query_rows},
                               {"key_stages", config.key_stages},
                               {"value_stages", config.value_stages},
                               {"query_stages", config.query_stages},
                               {"dout_stages", config.dout_stages},
                               {"dscore_stages", config.dscore_stages},
                               {"bias_stages", config.bias_stages}});
}

std::array<Field, 1> delta_fields(DType dtype) { return {Field("dtype", dtype)}; }

std::set<std::string> overloads_for(const BackwardConfig& config) {
  std::set<std::string> overloads;
  const auto add = [&](int columns, bool a_in_registers) {
    if (columns > 0) overloads.insert(wgmma_overload(config.dtype, columns, a_in_registers));
  };
  const auto add_pieces = [&](int columns) {
    add(lesser(columns, kWidestProduct), /*a_in_registers=*/true);
    add(columns - kWidestProduct, /*a_in_registers=*/true);
  };
  add(config.query_rows, /*a_in_registers=*/false);
  if (config.sums_dv) add_pieces(config.value_dim);
  if (config.sums_dk) add_pieces(config.head_dim);
  if (config.sums_dq) {
    add(kPanelColumns, /*a_in_registers=*/false);
    add(config.head_dim % kPanelColumns, /*a_in_registers=*/false);
  }
  return overloads;
}

}  // namespace

KernelSource source_of(const BackwardConfig& config, const Architecture& architecture) {
  const bool is_hopper = architecture.is_hopper();
  return {.name = concat("backward ", layer_name(config), ",", config.sums_dq ? " dq" : "",
                         config.sums_dk ? " dk" : "", config.sums_dv ? " dv" : "", ", tile ",
                         config.query_rows, "x", item_keys_of(config, architecture)),
          .entry = "onepass_backward",
          .text = kernel_text("Backward", "backward_config.cuh", fields_of(config),
                              is_hopper ? overloads_for(config) : std::set<std::string>{},
                              is_hopper ? "sm90/backward/kernel.cuh" : "sm80/backward.cuh")};
}

KernelKey key_of(const BackwardConfig& config) { return key_from("backward", fields_of(config)); }

KernelSource deltas_source(DType dtype) {
  return {
      .name = concat("backward ", name_of(dtype), ", deltas"),
      .entry = "onepass_deltas",
      .text = kernel_text("Delta", "backward_config.cuh", delta_fields(dtype), {}, "deltas.cuh")};
}

KernelKey deltas_key(DType dtype) { return key_from("deltas", delta_fields(dtype)); }

KernelSource sinks_source() {
  return {.name = "backward, sinks",
          .entry = "onepass_sinks",
          .text = "#include \"cuda/kernels/sinks.cuh\"\n"};
}

}  // namespace onepass::cuda
