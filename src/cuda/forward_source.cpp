#include "cuda/forward_source.hpp"

#include <array>
#include <set>
#include <string>

#include "core/errors.hpp"
#include "cuda/kernel_text.hpp"

namespace onepass::cuda {
namespace {

auto fields_of(const ForwardConfig& config) {
  return std::to_array<Field>({{"dtype", config.dtype},
                               {"key_dtype", config.key_dtype},
                               {"head_dim", config.head_dim},
                               {"value_dim", config.value_dim},
                               {"softcap", config.softcap},
                               {"alibi", config.alibi},
                               {"gather", config.gather},
                               {"invariant", config.invariant},
                               {"sums_dq", config.sums_dq},
                               {"splits", config.splits},
                               {"slabs", config.slabs},
                               {"key_rows", config.key_rows},
                               {"key_stages", config.key_stages},
                               {"query_stages", config.query_stages},
                               {"bias_stages", config.bias_stages},
                               {"overlap", config.overlap},
                               {"queries_in_registers", config.queries_in_registers},
                               {"resident_blocks", config.resident_blocks}});
}

auto fields_of(const DecodeConfig& config) {
  return std::to_array<Field>({{"dtype", config.dtype},
                               {"cache_dtype", config.cache_dtype},
                               {"head_dim", config.head_dim},
                               {"value_dim", config.value_dim},
                               {"softcap", config.softcap},
                               {"alibi", config.alibi},
                               {"float8_queries", config.float8_queries},
                               {"latent", config.latent},
                               {"aligned", config.aligned},
                               {"invariant", config.invariant},
                               {"wide", config.wide},
                               {"hopper", config.hopper},
                               {"key_rows", config.key_rows},
                               {"stages", config.stages},
                               {"step_keys", config.step_keys}});
}

/// All that a kernel that merges needs.
auto output_fields_of(const auto& config) {
  return std::to_array<Field>({{"dtype", config.dtype}, {"value_dim", config.value_dim}});
}

std::set<std::string> overloads_for(const ForwardConfig& config) {
  if (config.sums_dq) {
    return {wgmma_overload(config.dtype, config.key_rows, /*a_in_registers=*/false),
            wgmma_overload(config.dtype, config.head_dim, /*a_in_registers=*/true)};
  }
  std::set<std::string> overloads;
  for (int width = config.key_rows; width > 0; width -= config.width_step()) {
    overloads.insert(wgmma_overload(config.key_dtype, width, config.queries_in_registers));
  }
  if (!config.in_bytes()) {
    overloads.insert(wgmma_overload(config.dtype, config.value_dim, /*a_in_registers=*/true));
    return overloads;
  }
  // Under dropout, the 8 columns of the sums have a product of their own.
  overloads.insert(wgmma_overload(DType::kFloat8, 8, /*a_in_registers=*/true));
  for (int first = 0; first < config.product_columns(); first += config.piece_from(first)) {
    overloads.insert(
        wgmma_overload(DType::kFloat8, config.piece_from(first), /*a_in_registers=*/true));
  }
  return overloads;
}

template <typename Config>
std::string name_with_mode(const Config& config) {
  return layer_name(config) + (config.invariant ? " invariant" : "");
}

}  // namespace

KernelSource source_of(const ForwardConfig& config, const Architecture& architecture) {
  const bool is_hopper = architecture.is_hopper();
  return {.name = concat(config.sums_dq ? "backward dq " : "prefill ", name_with_mode(config),
                         config.gather ? " paged" : "", config.splits ? " split" : "",
                         config.in_bytes() ? concat(" in ", name_of(config.key_dtype)) : "",
                         ", tile ", config.slabs * kSlabRows, "x", config.key_rows),
          .entry = "onepass_forward",
          .text = kernel_text("Forward", "forward_config.cuh", fields_of(config),
                              is_hopper ? overloads_for(config) : std::set<std::string>{},
                              is_hopper ? "sm90/forward.cuh" : "sm80/forward.cuh")};
}

KernelSource source_of(const DecodeConfig& config) {
  std::set<std::string> overloads;
  if (config.has_own_scorers()) {
    overloads = {wgmma_overload(config.dtype, config.key_rows, /*a_in_registers=*/false),
                 wgmma_overload(config.dtype, config.product_columns(), /*a_in_registers=*/true)};
  } else if (config.warpgroup_keys() > 0) {
    overloads = {wgmma_overload(config.dtype, config.warpgroup_keys(), /*a_in_registers=*/true),
                 wgmma_overload(config.dtype, config.value_dim, /*a_in_registers=*/true)};
  }
  return {
      .name = concat(config.latent ? "latent " : "decode ", name_with_mode(config),
                     config.float8_queries ? ", float8 queries" : "",
                     config.aligned ? ", " : ", unaligned ", name_of(config.cache_dtype), " cache"),
      .entry = config.has_own_scorers() ? "onepass_latent" : "onepass_decode",
      .text = kernel_text("Decode", "decode_config.cuh", fields_of(config), overloads,
                          config.has_own_scorers() ? "sm90/latent.cuh" : "sm80/decode.cuh")};
}

KernelSource merge_source(const ForwardConfig& config) {
  return {.name = concat("merge parts ", name_of(config.dtype), " ", config.value_dim),
          .entry = "onepass_merge_parts",
          .text = kernel_text("Forward", "forward_config.cuh", output_fields_of(config), {},
                              "merge_parts.cuh")};
}

KernelSource merge_source(const DecodeConfig& config) {
  return {.name = concat("merge pieces ", name_of(config.dtype), " ", config.value_dim),
          .entry = "onepass_merge_pieces",
          .text = kernel_text("Decode", "decode_config.cuh", output_fields_of(config), {},
                              "merge_pieces.cuh")};
}

KernelSource plan_source() {
  return {.name = "plan", .entry = "onepass_plan", .text = "#include \"cuda/kernels/plan.cuh\"\n"};
}

KernelKey key_of(const ForwardConfig& config) { return key_from("prefill", fields_of(config)); }
KernelKey key_of(const DecodeConfig& config) { return key_from("decode", fields_of(config)); }

KernelKey merge_key(const ForwardConfig& config) {
  return key_from("merge parts", output_fields_of(config));
}

KernelKey merge_key(const DecodeConfig& config) {
  return key_from("merge pieces", output_fields_of(config));
}

}  // namespace onepass::cuda
