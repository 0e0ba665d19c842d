#include "cuda/decode_tiling.hpp"

#include <array>
#include <bit>
#include <functional>
#include <string_view>

#include "core/errors.hpp"
#include "cuda/counters.hpp"
#include "cuda/workload.hpp"

namespace onepass::cuda {
namespace {

/// In bytes of K and V: what a task costs besides its keys, and the least that is worth a split.
constexpr int kOverheadBytes = 64 * 1024;
constexpr int kMinSplitBytes = 256 * 1024;
constexpr int kMaxTeamSize = 8;
constexpr int kMostMultiprocessors = 256;

/// What one multiprocessor does in a second when the others do something else.
constexpr float kBytesPerSecond = 60e9F;
constexpr float kFlopsPerSecond = 5.5e12F;

int key_bytes(const DecodeConfig& config) {
  return 2 * (config.key_units() + config.value_units());
}

void fit_wide(DecodeConfig& config, int shared_bytes) {
  config.head_dim = round_up(config.head_dim, kPanelColumns);
  config.value_dim = round_up(config.value_dim, 2 * kPanelColumns);
  if (!config.hopper) {
    config.key_rows = 32;
    config.stages = 2;
    if (config.shared_bytes() > shared_bytes) config.key_rows = 16;
    config.stages = 3;
    config.step_keys = config.key_rows;
    return;
  }
  const int columns = config.head_dim + config.value_dim;
  const int room = kSharedBytes - 11 * 1024 - tile_bytes(kSlabRows, config.query_columns());
  config.key_rows = 2 * tile_bytes(64, columns) <= room ? 64 : 32;
  config.stages = lesser(room / tile_bytes(config.key_rows, columns), 4);
  config.step_keys = config.key_rows;
}

void fit_narrow_output(DecodeConfig& config) {
  const int step = 16 * values_per_unit(config.cache_dtype);
  config.head_dim = round_up(config.head_dim, step);
  config.value_dim = round_up(config.value_dim, step);
  if (config.value_parts() > 1) config.value_dim = 256;
  config.key_rows = 256;
  while (config.block_bytes() > config.slabs() * 32 * 1024) config.key_rows /= 2;
  // Each warp should have a step of every block.
  if (!config.hopper && config.key_rows < 128) config.step_keys = 16;
  if (config.head_dim > 192) config.step_keys = 16;  // The queries take most spare registers.
  // More in flight only lengthens the queue that page numbers and queries must also pass. A block
  // of integers holds fewer bytes.
  config.stages = config.has_token_scales() || !config.hopper ? 3 : 2;
}

}  // namespace

bool is_wide(const LayerKind& layer) {
  return layer.latent || layer.head_dim > 256 || layer.value_dim > 256;
}

DecodeConfig decode_config(const LayerKind& layer, bool aligned, const Architecture& architecture) {
  DecodeConfig config{.dtype = layer.dtype,
                      .cache_dtype = layer.cache_dtype.value_or(layer.dtype),
                      .head_dim = layer.head_dim,
                      .value_dim = layer.value_dim,
                      .softcap = layer.softcap,
                      .alibi = layer.alibi,
                      .float8_queries = layer.float8_queries,
                      .latent = layer.latent,
                      .aligned = aligned,
                      .invariant = layer.batch_invariant && !is_wide(layer),
                      .wide = is_wide(layer),
                      .hopper = architecture.is_hopper()};
  if (config.wide && is_narrow(config.cache_dtype)) {
    fail(ErrorCode::kUnsupported, "k is ", name_of(config.cache_dtype),
         ", but on CUDA a narrow cache needs head sizes of at most 256, and no qv");
  }
  config.wide ? fit_wide(config, architecture.shared_bytes()) : fit_narrow_output(config);
  while (config.shared_bytes() > architecture.shared_bytes()) --config.stages;
  return config;
}

int likely_longest_query(const Call& call) {
  const Sequences& queries = call.batch.queries;
  if (!queries.starts) return queries.tokens;
  if (call.max_seqlen_q > 0) return lesser(call.max_seqlen_q, queries.tokens);
  return greater(queries.tokens - call.batch.size + 1, 1);
}

DecodeTiling::DecodeTiling(const Call& call, const DecodeConfig& kernel, int max_tokens,
                           int multiprocessors, Arena& arena)
    : config(kernel) {
  const Batch& batch = call.batch;
  // A group of several tiles is taken as several columns, so that a team reads its keys once.
  const int heads = batch.group % config.tile_rows() == 0 ? config.tile_rows() : int{batch.group};
  const int columns = batch.heads / heads;
  int team_size = lesser(columns, lesser(kMaxTeamSize, multiprocessors));
  while (columns % team_size != 0) --team_size;
  blocks = multiprocessors / team_size * team_size;

  planner = {.batch = batch,
             .visibility = call.visibility,
             .max_tokens = max_tokens,
             .tile_rows = config.tile_rows(),
             .heads = heads,
             .team_size = team_size,
             .passes = columns / team_size};
  // As for the largest GPU, since a margin must not turn sharing on and so need more workspace.
  const Offset counters = greater(blocks, kMostMultiprocessors) + Offset{batch.size} * columns;
  if (call.plan != nullptr && call.may_share_prefixes && batch.size > 1 &&
      kFirstArrivalCounter + counters <= kCounterWords) {
    planner.plan = {call.prefix_plan(), batch.size};
    planner.max_member_tokens =
        lesser(lesser(max_tokens, likely_longest_query(call)),
               lesser(config.tile_rows() / heads, PrefixPlan<int>::kMaxTokens));
  }
  choose_unit(call);
  lay_out_partials(call, arena);
  has_many_tasks = tasks_of(call) >= Offset{3} * blocks;

  if (config.hopper && max_tokens < batch.queries.tokens) {
    const float pair_seconds = 2.0F * static_cast<float>(batch.heads) *
                               static_cast<float>(call.head_dim + call.value_dim) / kFlopsPerSecond;
    const float unit_seconds = static_cast<float>(team_size * key_bytes(config)) *
                               static_cast<float>(planner.unit) / kBytesPerSecond;
    prefill_cost = pair_seconds / unit_seconds;
  }
}

/// The finest unit in which the costs of the longest batch that the tensors allow fit an `int`.
void DecodeTiling::choose_unit(const Call& call) {
  constexpr Offset kMaxTasks = 1 << 24;
  constexpr Offset kMaxCost = (1 << 30) - 1;
  const Batch& batch = call.batch;
  const Offset rows = Offset{batch.queries.entries} * batch.queries.tokens * planner.heads;
  const Offset tasks = (rows / config.tile_rows() + batch.segments()) * planner.passes;
  if (tasks > kMaxTasks) {
    fail(ErrorCode::kUnsupported, "q makes ", tasks, " tiles, but decode on CUDA takes at most ",
         kMaxTasks, "; pass fewer sequences at once");
  }
  int unit = greater(config.step_keys, 32);
  const auto units_in = [&](int bytes) {
    return static_cast<int>(
        lesser<Offset>(ceil_div<Offset>(bytes, Offset{unit} * key_bytes(config)), 32));
  };
  while (tasks * (units_in(kOverheadBytes) + batch.keys.tokens / unit + 2) > kMaxCost) unit *= 2;
  // Where most multiprocessors would be idle, smaller tasks are worth a split.
  const int min_split_bytes = 4 * tasks_of(call) <= blocks ? kMinSplitBytes / 2 : kMinSplitBytes;
  planner.unit = unit;
  planner.overhead = units_in(kOverheadBytes);
  planner.min_split_cost =
      call.batch_invariant ? kMaxTokens : planner.overhead + units_in(min_split_bytes);
}

/// If all sequences are alike.
Offset DecodeTiling::tasks_of(const Call& call) const {
  const Batch& batch = call.batch;
  const Offset rows = Offset{typical_tokens(batch, batch.queries)} * planner.heads;
  return ceil_div<Offset>(rows, config.tile_rows()) * batch.size * (batch.heads / planner.heads);
}

void DecodeTiling::lay_out_partials(const Call& call, Arena& arena) {
  const Batch& batch = call.batch;
  const bool shares = planner.max_member_tokens > 0;
  const int dearest = planner.overhead + planner.unit.pieces(batch.keys.tokens);
  if (!shares && dearest <= planner.min_split_cost) return;

  const Offset tokens = lesser(planner.max_tokens, batch.queries.tokens);
  partials.own_rows = static_cast<int>(lesser<Offset>(tokens * planner.heads, config.tile_rows()));
  partials.member_rows = planner.max_member_tokens * planner.heads;
  partials.continuing_own = blocks * partials.own_rows;
  partials.continuing_shared = 2 * partials.continuing_own;
  partials.members = partials.continuing_shared + blocks * config.tile_rows();
  const int members = shares ? batch.size * (batch.heads / planner.heads) : 0;
  const Offset records = shares ? partials.members + members * 2 * (1 + partials.member_rows)
                                : partials.continuing_shared;
  partials.records = arena.take<float>(records * record_floats(config.value_dim));

  // The last block of a task merges 8 rows of 16 pieces in a microsecond. A launch costs two.
  const auto pieces =
      lesser<Offset>(blocks / greater<Offset>(tasks_of(call), 1), dearest / planner.overhead);
  const Offset rounds = ceil_div(partials.own_rows, 8) * ceil_div<Offset>(pieces, 16);
  const bool is_alone = planner.max_tokens >= batch.queries.tokens;
  // The list is taken either way, since a margin must need no more workspace.
  auto* list = arena.take<Piece>(Offset{2} * blocks);
  if (is_alone && pieces > 1 && rounds > 3) partials.left_pieces = list;
}

std::uint64_t DecodeTiling::signature() const {
  const Batch& batch = planner.batch;
  const Visibility& mask = planner.visibility;
  const auto given = [](const Sequences& side) {
    return (side.starts ? 1 : 0) + (side.used ? 2 : 0) + (side.batch_indices ? 4 : 0) +
           (side.left_padding ? 8 : 0);
  };
  const auto shape = std::to_array<int>({blocks,
                                         std::bit_cast<int>(prefill_cost),
                                         batch.size,
                                         batch.heads,
                                         batch.group,
                                         batch.queries.tokens,
                                         given(batch.queries),
                                         batch.keys.tokens,
                                         batch.keys.entries,
                                         given(batch.keys),
                                         batch.total_keys ? 1 : 0,
                                         mask.left,
                                         mask.right,
                                         mask.chunk,
                                         mask.top_left ? 1 : 0,
                                         mask.world_size,
                                         mask.rank,
                                         planner.max_tokens,
                                         planner.max_member_tokens,
                                         planner.tile_rows,
                                         planner.unit,
                                         planner.overhead,
                                         planner.min_split_cost});
  const std::string_view bytes(reinterpret_cast<const char*>(shape.data()), sizeof(shape));
  return std::hash<std::string_view>{}(bytes) | 1;
}

}  // namespace onepass::cuda
