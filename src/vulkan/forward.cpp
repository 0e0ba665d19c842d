#include "vulkan/forward.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "core/errors.hpp"

namespace onepass::vulkan {
namespace {

/// Every device takes this many blocks along each axis of a dispatch.
constexpr Offset kMaxGridSide = 65535;
constexpr int kWorkspaceAlignment = 16;

Arguments arguments_if_served(const Call& call) {
  const std::pair<bool, const char*> refused[] = {
      {call.mask_function != nullptr, "mask function"},
      {call.sparsity.has_value(), "mask pattern: pass the mask as a bias"},
      {call.score_function != nullptr, "score function"},
      {static_cast<bool>(call.dropout), "dropout"},
      {call.qv.data != nullptr && call.query_dtype != call.dtype, "qv with float8 queries"},
      {call.qv.data != nullptr && call.key_dtype != call.value_dtype,
       "qv with k and v of different types"}};
  for (const auto& [is_given, what] : refused) {
    if (is_given) fail(ErrorCode::kUnsupported, "the vulkan back end takes no ", what);
  }
  return Arguments(call);
}

/// The rows that one sequence has for each KV head, or a guess if the lengths are on the device.
int typical_rows(const Call& call) {
  constexpr int kMany = 1 << 16;  // More than any tile holds.
  if (call.batch_invariant) return kMany;
  const Batch& batch = call.batch;
  int tokens = batch.queries.tokens;
  if (batch.queries.starts) tokens = ceil_div(tokens, greater(batch.size, 1));
  return lesser(tokens * batch.group, kMany);
}

Demand demand_of(const Call& call, const Arguments& arguments) {
  const auto flag = [](bool value) { return value ? 1 : 0; };
  const bool is_latent = call.qv.data != nullptr;
  return {.operands = {.has_extras = flag(arguments.has_extras),
                       .query_dtype = call.query_dtype,
                       .key_dtype = call.key_dtype,
                       .value_dtype = call.value_dtype,
                       .bias_dtype = call.bias ? static_cast<int>(call.bias.dtype) : -1,
                       .has_dense_rows = flag(arguments.has_dense_rows()),
                       .has_dense_bias = flag(arguments.has_dense_bias()),
                       .is_paged = flag(static_cast<bool>(call.batch.pages)),
                       .is_latent = flag(is_latent),
                       .has_softcap = flag(call.scores.softcap > 0),
                       .has_slopes = flag(call.scores.alibi_slopes || call.max_bias > 0)},
          .product_dims = round_up(call.head_dim, kChunk) + (is_latent ? call.value_dim : 0),
          .value_dims = call.value_dim,
          .rows = typical_rows(call)};
}

Shader shader_of(const Tiling& tiling) {
  if (tiling.streams()) return Shader::kDecode;
  if (tiling.matrix.m == 0) return Shader::kPlain;
  return tiling.panel_dtype == DType::kFloat16 ? Shader::kFloat16Matrices
                                               : Shader::kBFloat16Matrices;
}

class Recorder {
 public:
  Recorder(const Gpu& gpu, const Execution& execution)
      : gpu_(gpu),
        device_(gpu.device()),
        commands_(static_cast<VkCommandBuffer>(execution.stream)),
        submitter_(execution.submitter) {}

  template <typename Constants>
  void dispatch(VkPipeline pipeline, const Constants& constants, std::array<Offset, 3> grid) const {
    device_.vkCmdBindPipeline(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    device_.vkCmdPushConstants(commands_, gpu_.layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0,
                               sizeof constants, &constants);
    device_.vkCmdDispatch(commands_, grid[0], grid[1], grid[2]);
  }

  /// A unit is a tile of one KV head, with all its splits. It submits after every `per_submission`
  /// units but the last, if the caller allows it.
  void dispatch_in_parts(VkPipeline pipeline, Params params, Offset tiles, Offset per_submission) {
    const Offset heads = params.kv_heads;
    for (Offset first = 0; first < tiles * heads;) {
      if (first > 0 && first % per_submission == 0 && submitter_.submit != nullptr) {
        commands_ = static_cast<VkCommandBuffer>(submitter_.submit(submitter_.context));
      }
      const Offset room = lesser(tiles * heads - first, per_submission - first % per_submission);
      const Offset width = std::min({room, heads - first % heads, kMaxGridSide});
      const Offset depth = width == heads ? lesser(room / heads, kMaxGridSide) : 1;
      params.first_tile = static_cast<int>(first / heads);
      params.first_kv_head = static_cast<int>(first % heads);
      dispatch(pipeline, params, {width, params.splits, depth});
      first += width * depth;
    }
  }

  void barrier() const {
    const VkMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                  .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
                                  .dstAccessMask = VK_ACCESS_SHADER_READ_BIT};
    device_.vkCmdPipelineBarrier(commands_, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                                 VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, 0, 1, &barrier, 0, nullptr,
                                 0, nullptr);
  }

  void store(VkPipeline pipeline, uint64_t address, const Extras& extras) const {
    const auto bytes = std::as_bytes(std::span(&extras, 1));
    for (std::size_t done = 0; done < bytes.size(); done += sizeof(Store::words)) {
      Store piece{.address = address + done};
      std::memcpy(piece.words, &bytes[done], std::min(bytes.size() - done, sizeof piece.words));
      dispatch(pipeline, piece, {1, 1, 1});
    }
  }

 private:
  const Gpu& gpu_;
  const DeviceFunctions& device_;
  VkCommandBuffer commands_;
  Submitter submitter_;
};

}  // namespace

Forward::Forward(const Call& call, const Capabilities& device)
    : arguments_(arguments_if_served(call)),
      demand_(demand_of(call, arguments_)),
      tiling_(choose_tiling(demand_, device)) {
  if (!call.batch_invariant) lower_tiles(device);
  arguments_.params.splits = call.batch_invariant ? 1 : choose_splits(device);
  if (tiles() * arguments_.params.kv_heads > std::numeric_limits<int>::max())
    fail(ErrorCode::kUnsupported, "q has too many sequences and heads for Vulkan");
}

Offset Forward::output_rows() const {
  const Params& params = arguments_.params;
  return Offset{entries()} * params.query_tokens * params.kv_heads * params.group;
}

/// Of one KV head, numbered as work.glsl does.
Offset Forward::tiles() const {
  const Params& params = arguments_.params;
  const Offset rows = Offset{params.query_tokens} * params.group;
  const Offset tile_rows = tiling_.workers.tile_rows();
  return has_packed_queries() ? rows / tile_rows + params.sequences + 2
                              : ceil_div(rows, tile_rows) * params.sequences;
}

/// The most keys that one tile visits.
int Forward::longest_run() const {
  const Params& params = arguments_.params;
  return lesser(params.key_tokens,
                params.window_left + params.window_right + tiling_.workers.tile_rows());
}

Offset Forward::key_tiles() const { return ceil_div(longest_run(), tiling_.workers.tile_keys()); }

/// The blocks that the device runs at once.
Offset Forward::places(const Capabilities& device) const {
  // Decoding blocks is arithmetic, which a third subgroup for each scheduler speeds up. Only the
  // simplest shaders leave it the registers.
  const Operands& operands = demand_.operands;
  const auto is_simple = [](DType dtype) { return dtype == DType::kQ8_0 || dtype == DType::kQ4_0; };
  const bool takes_more = tiling_.streams() && tiling_.workers.rows <= 4 &&
                          tiling_.workers.lanes <= 16 && operands.has_extras == 0 &&
                          is_simple(operands.key_dtype) && is_simple(operands.value_dtype);
  return Offset{device.compute_units} * greater((takes_more ? 384 : 256) / tiling_.threads, 1);
}

/// A small call is soonest done by many short blocks. So its tiles are cut lower, until they would
/// keep half of the device busy.
void Forward::lower_tiles(const Capabilities& device) {
  constexpr int kLeastRows = 16;
  const auto blocks = [&] { return tiles() * arguments_.params.kv_heads * key_tiles(); };
  while (tiling_.workers.tile_rows() > kLeastRows && demand_.rows > kLeastRows &&
         2 * blocks() < places(device)) {
    demand_.rows = lesser(power_of_two_from(demand_.rows), tiling_.workers.tile_rows()) / 2;
    tiling_ = choose_tiling(demand_, device);
  }
}

/// As many as fill the device once, or a few more if its last wave of blocks would be half idle.
int Forward::choose_splits(const Capabilities& device) const {
  if (key_tiles() == 0 || output_rows() > kMaxGridSide) return 1;
  const Params& params = arguments_.params;
  const Offset blocks = tiles() * params.kv_heads;
  const bool is_plain = tiling_.matrix.m == 0;
  auto wanted = greater<Offset>(places(device) / blocks, 1);
  const bool may_be_causal = demand_.operands.bias_dtype >= 0 || params.window_right == 0;
  if (may_be_causal && params.query_tokens > longest_run() / 2) {
    // The tiles differ in length. Halves even that out, but matrices would not repay the merge.
    if (is_plain) wanted = greater(2 * places(device) / blocks, wanted);
  } else if (!tiling_.streams()) {
    // What a split costs to start, end and merge, in keys.
    const int overhead = is_plain ? 128 : 512;
    const auto time = [&](Offset splits) {
      return ceil_div(blocks * splits, places(device)) * (longest_run() / splits + overhead);
    };
    for (Offset splits = wanted + 1; splits <= 4; ++splits) {
      if (time(splits) < time(wanted)) wanted = splits;
    }
  }
  wanted = std::min({wanted, key_tiles(), Offset{kMergedParts} * tiling_.subgroup_size});
  return static_cast<int>(ceil_div(key_tiles(), ceil_div(key_tiles(), wanted)));
}

int Forward::merge_lanes() const {
  return power_of_two_from(ceil_div(arguments_.params.splits, kMergedParts));
}

std::size_t Forward::workspace_bytes() const {
  const Params& params = arguments_.params;
  if (params.splits == 1) return arguments_.has_extras ? kExtrasBytes : 0;
  return kExtrasBytes +
         output_rows() * params.splits * (round_up(params.value_dim, 4) + 2) * sizeof(float);
}

Forward::Pipelines Forward::pipelines(Gpu& gpu) const {
  Pipelines found{.attend = gpu.pipeline(shader_of(tiling_), Config{demand_.operands, tiling_})};
  if (arguments_.params.splits > 1) {
    found.merge = gpu.pipeline(Shader::kMerge, std::array{demand_.operands.has_extras,
                                                          merge_lanes(), tiling_.subgroup_size});
  }
  if (arguments_.has_extras) found.store = gpu.pipeline(Shader::kStore, tiling_.subgroup_size);
  return found;
}

void Forward::record(const Gpu& gpu, const Pipelines& pipelines, const Execution& execution) const {
  Params params = arguments_.params;
  params.workspace = std::bit_cast<std::uintptr_t>(execution.workspace.data());
  require(execution.workspace.size() >= workspace_bytes(), "the workspace has ",
          execution.workspace.size(), " bytes, but this call needs ", workspace_bytes());
  require(workspace_bytes() == 0 || params.workspace % kWorkspaceAlignment == 0,
          "the workspace's address must be a multiple of ", kWorkspaceAlignment, " bytes");

  Recorder recorder(gpu, execution);
  if (arguments_.has_extras) {
    recorder.store(pipelines.store, params.workspace, arguments_.extras);
    recorder.barrier();
  }
  // Fewer blocks than fill the device once would end no sooner.
  const Capabilities& device = gpu.capabilities();
  const double tile_flops = 2.0 * tiling_.workers.tile_rows() * (longest_run() + 1) *
                            (demand_.product_dims + demand_.value_dims);
  const auto per_submission =
      greater<Offset>(static_cast<Offset>(device.submission_flops / tile_flops),
                      ceil_div(device.compute_units, params.splits));
  recorder.dispatch_in_parts(pipelines.attend, params, tiles(), per_submission);
  if (params.splits == 1) return;

  recorder.barrier();
  const Offset threads = Offset{params.kv_heads} * params.group * merge_lanes() *
                         power_of_two_from(ceil_div(params.value_dim, 4));
  recorder.dispatch(pipelines.merge, params,
                    {ceil_div<Offset>(threads, kMergeThreads), params.query_tokens, entries()});
}

}  // namespace onepass::vulkan
