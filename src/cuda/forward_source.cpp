#include "cuda/forward_source.hpp"

#include <array>
#include <set>
#include <string>

#include "core/errors.hpp"
#include "cuda/gpu.hpp"
#include "cuda/kernel_text.hpp"

namespace onepass::cuda {
namespace {

auto fields_of(const ForwardConfig& config) {
  return std::to_array<Field>({{"dtype", config.dtype, 4},
                               {"head_dim", config.head_dim, 10},
                               {"value_dim", config.value_dim, 10},
                               {"softcap", config.softcap, 1},
                               {"alibi", config.alibi, 1},
                               {"slabs", config.slabs, 3},
                               {"key_rows", config.key_rows, 9},
                               {"key_stages", config.key_stages, 4},
                               {"query_stages", config.query_stages, 4},
                               {"overlap", config.overlap, 1},
                               {"queries_in_registers", config.queries_in_registers, 1}});
}

}  // namespace

KernelSource source_of(const ForwardConfig& config) {
  std::set overloads{wgmma_overload(config.dtype, config.value_dim, /*a_in_registers=*/true)};
  for (int width = config.key_rows; width > 0; width -= config.width_step()) {
    overloads.insert(wgmma_overload(config.dtype, width, config.queries_in_registers));
  }
  return {.name = concat("forward ", layer_name(config), ", tile ", config.slabs * kSlabRows, "x",
                         config.key_rows),
          .entry = "onepass_forward",
          .architecture = kHopper,
          .text = kernel_text("Forward", "forward_config.cuh", fields_of(config), overloads,
                              "sm90/forward.cuh")};
}

std::uint64_t key_of(const ForwardConfig& config) { return key_from('F', fields_of(config)); }

}  // namespace onepass::cuda
