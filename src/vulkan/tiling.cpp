#include "vulkan/tiling.hpp"

#include <algorithm>
#include <bit>
#include <optional>

#include "core/errors.hpp"
#include "core/portable/range.hpp"
#include "vulkan/params.hpp"

namespace onepass::vulkan {
namespace {

constexpr int kWordBytes = 16;
/// Of shared memory, for small arrays and padding.
constexpr int kSpareBytes = 256;
constexpr int kMaxTileKeys = 64;
/// The most chunks of a panel that one thread holds.
constexpr int kMaxFetches = 4;

/// The free choices of a tiling. The rest follows from them.
struct Shape {
  Workers workers;
  DType panel_dtype = DType::kFloat32;
  MatrixShape matrix;
  bool resident_queries = false;
  bool interleaved = false;
  bool stashes_ahead = false;
};

/// The shared arrays other than `stage`.
int bookkeeping_bytes(const Shape& shape, const Operands& operands) {
  const Workers& workers = shape.workers;
  const auto [m, n, k] = shape.matrix;
  const bool has_bias = operands.bias_dtype >= 0;
  // A `Row` and an `Ending`, then shares and peaks.
  const int row_bytes = 32 + 16 + 4 * workers.key_parts * (1 + workers.value_parts);
  const int survey_bytes = has_bias ? kStretch / 8 + kStretch / kChunk / 8 : 0;
  return workers.tile_rows() * row_bytes + survey_bytes + 4 * m * n +
         2 * workers.count() * m * std::max(n, k) + kSpareBytes;
}

/// The cheapest pieces that are multiples of `unit`, and at most `most`. Each costs a barrier.
Pieces pieces_of(int dims, int unit, int most) {
  constexpr int kBarrierInDims = 16;
  const auto cost = [](const Pieces& pieces) {
    return pieces.count * (pieces.dims + kBarrierInDims);
  };
  Pieces best{ceil_div(dims, unit), unit};
  for (int each = unit; each <= most; each += unit) {
    if (const Pieces pieces{ceil_div(dims, each), each}; cost(pieces) < cost(best)) best = pieces;
  }
  return best;
}

/// The greatest multiple of `unit` that divides `dims` and is at most `most`, or else `unit`.
int slab_of(int dims, int unit, int most) {
  int slab = std::max(most / unit, 1) * unit;
  while (dims % slab != 0) slab -= unit;
  return slab;
}

/// The 16-bit type that can stand for K and V, or else float32.
DType short_dtype(const Operands& operands) {
  const auto both = [&](auto holds) {
    return holds(operands.key_dtype) && holds(operands.value_dtype);
  };
  if (both([](DType dtype) { return dtype == DType::kBFloat16; })) return DType::kBFloat16;
  const bool is_half =
      both([](DType dtype) { return dtype == DType::kFloat16 || is_block(dtype); });
  return is_half && operands.query_dtype != DType::kBFloat16 ? DType::kFloat16 : DType::kFloat32;
}

/// float32 queries would lose too much in bfloat16.
std::optional<MatrixShape> matrix_for(const Operands& operands, const Capabilities& device) {
  const DType dtype = short_dtype(operands);
  if (dtype == DType::kFloat16) return device.float16_matrices;
  return dtype == operands.query_dtype && dtype == DType::kBFloat16 ? device.bfloat16_matrices
                                                                    : std::nullopt;
}

/// A lane can spare about 64 registers for its outputs, and as many for its queries.
constexpr int kRegisters = 64;

Shape cooperative_shape(const Demand& demand, const Capabilities& device, MatrixShape matrix) {
  const int lanes = device.subgroup_size;
  const int least_keys = std::max(matrix.n, matrix.k);
  const int operand_registers =
      matrix.m * demand.product_dims / lanes / (device.doubles_operands ? 1 : 2);
  const int output_registers = matrix.m * demand.value_dims / lanes;
  // Workers that part the values all repeat the products with K. So where it can, a prompt rather
  // takes fewer keys, to make room for wide outputs.
  const bool is_wide = device.holds_wide_outputs && demand.rows > 4 * matrix.m &&
                       operand_registers <= kRegisters && kRegisters < output_registers &&
                       output_registers <= 2 * kRegisters;
  const int wanted_value_parts =
      is_wide ? 1 : power_of_two_from(ceil_div(output_registers, kRegisters));
  // In decode, two small blocks hide each other's barriers.
  const int halving = demand.rows <= matrix.m && wanted_value_parts <= 2 ? 2 : 1;
  const int count = std::min(device.max_threads / lanes, 8 / halving);
  const int least_value_parts = std::min(wanted_value_parts, count);
  Workers workers{.lanes = lanes, .rows = matrix.m};
  workers.row_parts =
      std::min(power_of_two_from(ceil_div(demand.rows, workers.rows)), count / least_value_parts);
  workers.key_parts =
      std::min(count / least_value_parts / workers.row_parts, kMaxTileKeys / halving / least_keys);
  workers.value_parts = count / workers.count();
  workers.keys =
      std::max(device.worker_keys / (is_wide ? 2 : halving) / workers.key_parts, least_keys);
  return {.workers = workers,
          .panel_dtype = short_dtype(demand.operands),
          .matrix = matrix,
          .resident_queries = operand_registers > kRegisters,
          .stashes_ahead = is_wide};
}

Shape plain_shape(const Demand& demand, const Capabilities& device) {
  const int dims = demand.product_dims + demand.value_dims;
  // Wide heads need more lanes to fit the registers, but a whole subgroup must fit one tile.
  // Fewer lanes shuffle less, but make the tile taller.
  const int least_lanes = dims <= 128 && demand.rows >= 256 && device.holds_wide_outputs ? 4 : 8;
  const int lanes =
      std::min(dims <= 320 || device.subgroup_size > 64 ? least_lanes : 16, device.subgroup_size);
  const int count = std::min(device.max_threads, 256) / lanes;
  const int least_row_parts = std::max(count * lanes / kMaxTileKeys, 1);
  int most_rows =
      std::clamp(static_cast<int>(std::bit_floor<unsigned>(2 * kRegisters * lanes / dims)), 1, 4);
  // Workers that part the keys sum each tile apart, in a second set of outputs.
  if (2 * demand.rows <= count * most_rows && !device.holds_wide_outputs)
    most_rows = ceil_div(most_rows, 2);
  Workers workers{
      .lanes = lanes,
      .rows = std::min(power_of_two_from(ceil_div(demand.rows, least_row_parts)), most_rows)};
  workers.row_parts =
      std::clamp(power_of_two_from(ceil_div(demand.rows, workers.rows)), least_row_parts, count);
  workers.key_parts = count / workers.row_parts;
  // Half the keys that matrices take, and fewer where the rows of K are longer.
  workers.keys = std::max(device.worker_keys * 4 / std::max(lanes, 8) / workers.key_parts, lanes);
  const bool is_decode = workers.key_parts > 1;
  // Decode reads each value a few times only, and gains more from short panels than widening costs.
  return {.workers = workers,
          .panel_dtype = is_decode ? short_dtype(demand.operands) : DType::kFloat32,
          .interleaved = !is_decode};
}

/// Gives up whatever takes the most shared memory. False if nothing is left.
bool shrink(Shape& shape, const Capabilities& device) {
  Workers& workers = shape.workers;
  const bool spares_workers = workers.count() * workers.lanes > device.subgroup_size;
  const int least_keys =
      shape.matrix.m > 0 ? std::max(shape.matrix.n, shape.matrix.k) : workers.lanes;
  const bool rows_rule = shape.resident_queries || workers.tile_rows() > workers.tile_keys();
  if (workers.row_parts > 1 && spares_workers && rows_rule) {
    workers.row_parts /= 2;
  } else if (workers.keys > least_keys) {
    workers.keys /= 2;
  } else if (workers.key_parts > 1 && spares_workers) {
    workers.key_parts /= 2;
  } else {
    return false;
  }
  return true;
}

/// Nothing if it does not fit the device's shared memory.
std::optional<Tiling> lay_out(const Shape& shape, const Demand& demand,
                              const Capabilities& device) {
  const Workers& workers = shape.workers;
  const bool is_plain = shape.matrix.m == 0;
  const int threads = workers.count() * workers.lanes;
  const int word_values = kWordBytes / bytes_of(shape.panel_dtype);
  const int padding = is_plain ? 0 : 1;
  const int key_unit = is_plain ? workers.lanes * word_values : shape.matrix.k;
  const int value_unit = is_plain ? key_unit : shape.matrix.n * workers.value_parts;
  const int query_values = is_plain ? 4 : word_values;
  const int rows = workers.tile_rows();
  const int keys = workers.tile_keys();
  const int output_rows = rows * workers.key_parts;
  const auto query_words = [&](int dims) { return rows * (dims / query_values + padding); };

  const int words = (device.shared_bytes - bookkeeping_bytes(shape, demand.operands)) / kWordBytes;
  const int free_words =
      words - (shape.resident_queries ? query_words(round_up(demand.product_dims, key_unit)) : 0);
  const int most_dims = std::min((free_words / 2 / keys - padding) * word_values,
                                 kMaxFetches * kChunk * threads / keys);
  Tiling tiling{.threads = threads,
                .subgroup_size = device.subgroup_size,
                .workers = workers,
                .key_panels = pieces_of(demand.product_dims, key_unit, most_dims),
                .value_panels = pieces_of(demand.value_dims, value_unit, most_dims),
                .panel_dtype = shape.panel_dtype,
                .matrix = shape.matrix,
                .row_run = is_plain ? 0 : device.row_run,
                .is_interleaved = shape.interleaved ? 1 : 0,
                .unrolled_rounds = std::clamp(device.worker_keys / 8 * workers.lanes / workers.keys,
                                              1, workers.lanes),
                .stashes_ahead = shape.stashes_ahead ? 1 : 0};
  tiling.panel_words =
      keys * (std::max(tiling.key_panels.dims, tiling.value_panels.dims) / word_values + padding);

  // Slabs use the panels' memory, and more only if they must.
  const int spare = 2 * tiling.panel_words;
  const int product_dims = tiling.key_panels.total();
  const int most_query_dims =
      std::min((spare / rows - padding) * query_values, 8 * kChunk * threads / rows);
  tiling.query_slab_dims =
      shape.resident_queries ? product_dims : slab_of(product_dims, key_unit, most_query_dims);
  tiling.output_slab_dims =
      slab_of(tiling.value_panels.total(), value_unit, (spare / output_rows - 1) * 4);
  tiling.resident_words = shape.resident_queries ? query_words(product_dims) : 0;
  tiling.stage_words = std::max({spare, query_words(tiling.query_slab_dims) - tiling.resident_words,
                                 output_rows * (tiling.output_slab_dims / 4 + 1)});
  if (tiling.stage_words + tiling.resident_words > words) return std::nullopt;
  return tiling;
}

/// For decode.comp. Nothing if the rows are too many or too wide.
std::optional<Tiling> streaming(const Demand& demand, const Capabilities& device) {
  const int chunks = ceil_div(std::max(demand.product_dims, demand.value_dims), kChunk);
  const int lane_chunks = power_of_two_from(ceil_div(chunks, device.subgroup_size));
  const int rows = std::min(
      {power_of_two_from(demand.rows), kRegisters / kChunk / lane_chunks, device.subgroup_size});
  // Each tile reads K and V again. A few still cost less than staging them for plain arithmetic.
  const int most_tiles = matrix_for(demand.operands, device) ? 1 : 4;
  if (demand.rows > rows * most_tiles) return std::nullopt;

  const int lanes = std::min(power_of_two_from(std::max(chunks, rows)), device.subgroup_size);
  const int threads = std::min(kMergedParts * device.subgroup_size, device.max_threads);
  const int dims = lanes * kChunk;
  const Pieces values{ceil_div(demand.value_dims, dims), dims};
  // Fewer rows leave the registers for more loads.
  const int keys = std::max((rows <= 2 ? 8 : 4) / lane_chunks, 1);
  const Tiling tiling{
      .threads = threads,
      .subgroup_size = device.subgroup_size,
      .workers = {.lanes = lanes, .rows = rows, .keys = keys, .key_parts = threads / lanes},
      .key_panels = {ceil_div(demand.product_dims, dims), dims},
      .value_panels = values,
      .stage_words = threads / device.subgroup_size * rows * values.total() / 4};
  if (tiling.stage_words * kWordBytes + kSpareBytes > device.shared_bytes) return std::nullopt;
  return tiling;
}

}  // namespace

Tiling choose_tiling(const Demand& demand, const Capabilities& device) {
  const auto fitted = [&](Shape shape) {
    std::optional<Tiling> tiling = lay_out(shape, demand, device);
    while (!tiling && shrink(shape, device)) tiling = lay_out(shape, demand, device);
    return tiling;
  };
  std::optional<Tiling> tiling = streaming(demand, device);
  if (const auto matrix = matrix_for(demand.operands, device); matrix && !tiling) {
    tiling = fitted(cooperative_shape(demand, device, *matrix));
  }
  if (!tiling) tiling = fitted(plain_shape(demand, device));
  if (!tiling) {
    fail(ErrorCode::kUnsupported, "heads of ", demand.product_dims, " and ", demand.value_dims,
         " do not fit this Vulkan device's shared memory");
  }
  return *tiling;
}

}  // namespace onepass::vulkan
