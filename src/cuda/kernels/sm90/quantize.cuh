// The fast mode's first pass, in two launches: one finds a centre for each sequence's keys, and one
// rounds Q and K to int8, and V to float8, which it also transposes. It is bound by memory.
//
// With a centre c and a rotation H, q · k = Hq · H(k - c) + q · c. Centring takes away what all
// keys share, and the rotation spreads outliers over the row, so both leave less to round.
//
// The host defines `kQuantize` before it includes this file.
#pragma once

#include "cuda/kernels/byte_scales.cuh"
#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/narrow_types.cuh"
#include "cuda/kernels/common/team.cuh"
#include "cuda/kernels/common/widen.cuh"
#include "cuda/kernels/sm90/transpose_bytes.cuh"

namespace onepass::cuda {

using Rounders = Team<kQuantizeThreads, 0>;

inline int row_in_block() { return thread_index() / kQuantizeLanes; }

/// A lane's share of a row: every fourth run of 8 columns.
template <int kColumns>
struct RowShare {
  static constexpr int kValues = kColumns / kQuantizeLanes;

  float value[kValues];

  static int column_of(int index) { return index / 8 * 32 + 8 * lane_in_quad() + index % 8; }

  /// A null row, and columns from `columns` on, are zeros.
  RowShare(const unsigned short* row, int columns) {
    unrolled<kValues / 8>([&](int run) {
      Words<4> pairs{};
      if (row != nullptr && column_of(8 * run) < columns) {
        pairs = reinterpret_cast<const Words<4>&>(row[column_of(8 * run)]);
      }
      unrolled<8>(
          [&](int i) { value[8 * run + i] = widen<kQuantize.dtype>(pairs.word[i / 2], i % 2); });
    });
  }

  /// Calls `body(value, number)`, with the number that `numbers` has for the value's column.
  template <typename Body>
  void zip(const float* numbers, Body body) {
    const auto* aligned = static_cast<const float*>(__builtin_assume_aligned(numbers, 32));
    unrolled<kValues>([&](int index) { body(value[index], aligned[column_of(index)]); });
  }

  /// By a Hadamard matrix with fixed signs. It makes the row `sqrt(kColumns)` times as long.
  void rotate() {
    constexpr unsigned long long kSigns = 0x9e3779b97f4a7c15ULL;
    unrolled<kValues>([&](int i) { value[i] = (kSigns >> i & 1) != 0 ? -value[i] : value[i]; });
#pragma unroll
    for (int span = 1; span < kValues; span *= 2) {
      unrolled<kValues>([&](int i) {
        if ((i & span) != 0) return;
        const float other = value[i + span];
        value[i + span] = value[i] - other;
        value[i] += other;
      });
    }
#pragma unroll
    for (int lanes = 1; lanes < kQuantizeLanes; lanes *= 2) {
      const float sign = (lane_index() & lanes) != 0 ? -1 : 1;
      for (float& x : value) x = fused(x, sign, from_lane_xor(x, lanes));
    }
  }

  [[nodiscard]] float largest() const {
    float found = 0;
    for (const float x : value) found = maximum(found, magnitude(x));
    return found;
  }

  /// Each lane's columns end side by side. Q and K agree on that, so their products do not change.
  void store_int8(char* row, float unit) const {
    const float factor = inverse_of(unit);
    unrolled<kValues / 16>([&](int piece) {
      Words<4> bytes;
      unrolled<4>([&](int word) {
        // A sum with 1.5 * 2^23 has the rounded integer in its low bits.
        const auto rounded = [&](int i) {
          return __builtin_bit_cast(unsigned,
                                    fused(value[16 * piece + 4 * word + i], factor, 0x1.8p23F));
        };
        bytes.word[word] = pick_bytes(pick_bytes(rounded(0), rounded(1), 0x40),
                                      pick_bytes(rounded(2), rounded(3), 0x40), 0x5410);
      });
      store_global(row + 16 * (kQuantizeLanes * piece + lane_in_quad()), bytes, row != nullptr);
    });
  }

  template <typename Tile>
  void store_float8(Tile& tile, float unit) const {
    const float factor = inverse_of(unit);
    unrolled<kValues / 8>([&](int run) {
      const auto four = [&](int first) {
        const float* x = &value[8 * run + first];
        return narrow_float8_quad(x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor);
      };
      const int column = column_of(8 * run);
      reinterpret_cast<Words<2>*>(&tile.chunk_at(row_in_block(), column / 16))[column / 8 % 2] = {
          four(0), four(4)};
    });
  }

  /// A unit of zeros, or of numbers too small to tell from them, gives zeros.
  static float inverse_of(float unit) { return unit > 0x1p-120F ? reciprocal(unit) : 0; }
};

using KeyShare = RowShare<kQuantize.head_dim>;
constexpr float kLargestInt8 = 127;
constexpr float kLargestFloat8 = 448;

inline float block_maximum(float value, Rounders& team) {
  team.gather(warp_maximum(value), [&](int, float part) { value = maximum(value, part); });
  return value;
}

struct ValueTiles {
  SharedTile<kByteBlockKeys, kQuantize.value_dim / 2> by_keys;
  SharedTile<kQuantize.value_dim, kByteBlockKeys / 2> by_columns;
};

/// One KV head of one sequence.
class Column {
 public:
  Column(const QuantizeParams& params, int sequence, int kv_head)
      : params_(params), sequence_(params.batch[sequence]), kv_head_(kv_head) {
    if (sequence_.queries.capacity >= params.min_tokens) {
      keys_ = params.visibility.reach(sequence_, {.end = sequence_.queries.length}).any;
    }
  }

  /// Any centre keeps the scores right, so the mean of a few keys will do.
  void find_centre() const {
    const int samples = lesser(keys_.size(), int{kByteBlockKeys});
    const int index = row_in_block();
    const int key = index < samples ? keys_.begin + index * (keys_.size() / samples) : -1;
    const KeyShare sample(source(params_.from.k, key), params_.head_dim);
    __shared__ float of_warp[kQuantizeThreads / kWarpThreads][kQuantize.head_dim];
    unrolled<KeyShare::kValues>([&](int i) {
      float sum = sample.value[i];
      unrolled<3>([&](int step) { sum += from_lane_xor(sum, kQuantizeLanes << step); });
      of_warp[Rounders::warp()][KeyShare::column_of(i)] = sum;
    });
    Rounders::sync();
    if (thread_index() >= kQuantize.head_dim) return;
    float total = 0;
    for (const auto& sums_of_warp : of_warp) total += sums_of_warp[thread_index()];
    centre()[thread_index()] = total * reciprocal(static_cast<float>(greater(samples, 1)));
  }

  void round_queries(int head, int block) const {
    const Span& span = sequence_.queries;
    const int query = block * kByteBlockKeys + row_in_block();
    const bool exists = query < span.length && span.capacity >= params_.min_tokens;
    const int token = span.first_row + query;
    KeyShare row(exists ? params_.from.q.row<unsigned short>(span.batch, token, head) : nullptr,
                 params_.head_dim);
    float shift = 0;
    row.zip(centre(), [&](float x, float centre) { shift += x * centre; });
    shift = quad_sum(shift);
    row.rotate();
    const float unit = quad_maximum(row.largest()) * (1 / kLargestInt8);
    row.store_int8(exists ? params_.q.row<char>(span.batch, token, head) : nullptr, unit);
    if (exists) params_.scales.of_row(sequence_, head, query) = {unit / kQuantize.head_dim, shift};
  }

  void round_keys(int block, Rounders& team) const {
    const int key = block * kByteBlockKeys + row_in_block();
    KeyShare row(source(params_.from.k, key), params_.head_dim);
    if (keys_.contains(key)) row.zip(centre(), [](float& x, float centre) { x -= centre; });
    row.rotate();
    const float unit = block_maximum(row.largest(), team) * (1 / kLargestInt8);
    row.store_int8(target(key), unit);
    if (thread_index() == 0) scale_of(block).key = unit;
  }

  void round_values(int block, Rounders& team) const {
    const int key = block * kByteBlockKeys + row_in_block();
    const RowShare<kQuantize.value_dim> row(source(params_.from.v, key), params_.value_dim);
    const float least_unit = block_maximum(row.largest(), team) * (1 / kLargestFloat8);
    const int exponent =
        greater((__builtin_bit_cast(int, least_unit) >> 23) - 126, kLeastValueExponent);
    if (thread_index() == 0) scale_of(block).value_exponent = exponent;

    extern __shared__ ValueTiles value_tiles[];
    auto& [by_keys, by_columns] = value_tiles[0];
    row.store_float8(by_keys, two_to_the(exponent));
    Rounders::sync();
    if (Rounders::warp() < kWarpgroupWarps)
      transpose_bytes<kWarpgroupWarps>(by_keys, by_columns, Rounders::warp());
    Rounders::sync();
    auto* to = reinterpret_cast<Words<4>*>(
        params_.scales.values_of(sequence_, kv_head_, block * kByteBlockKeys));
    for (int chunk = thread_index(); chunk < 8 * kQuantize.value_dim; chunk += kQuantizeThreads) {
      to[chunk] = by_columns.chunks[0][chunk / 8][chunk % 8];
    }
  }

  [[nodiscard]] bool reads_block(int block) const {
    return keys_.overlaps({block * kByteBlockKeys, (block + 1) * kByteBlockKeys});
  }

 private:
  [[nodiscard]] float* centre() const {
    const Offset column = Offset{sequence_.index} * params_.batch.kv_heads() + kv_head_;
    return params_.centres + column * kQuantize.head_dim;
  }

  [[nodiscard]] BlockScale& scale_of(int block) const {
    return params_.scales.blocks[params_.scales.first_block(sequence_, kv_head_) + block];
  }

  /// Null for a key that no query sees, which may hold anything.
  [[nodiscard]] const unsigned short* source(const HeadsView& view, int key) const {
    if (!keys_.contains(key)) return nullptr;
    const Slot slot =
        params_.batch.pages.locate(sequence_.keys.batch, sequence_.keys.first_row + key);
    return view.row<unsigned short>(slot.entry, slot.token, kv_head_);
  }

  [[nodiscard]] char* target(int key) const {
    if (key >= keys_.end) return nullptr;
    return params_.k.row<char>(params_.batch.keys.starts ? 0 : sequence_.index,
                               sequence_.keys.first_row + key, kv_head_);
  }

  const QuantizeParams& params_;
  Sequence sequence_;
  int kv_head_;
  Range keys_;  ///< That any query sees.
};

struct SequenceBlock {
  int sequence;
  int block;
};

inline SequenceBlock locate(int number, const BlockNumbers& numbers, const Sequences& rows,
                            int sequences) {
  if (!numbers.is_packed)
    return {number / numbers.sequence_blocks, number % numbers.sequence_blocks};
  const auto first_of = [&](int i) { return numbers.first_of(i, {.first_row = rows.start(i)}); };
  const int sequence = last_at_or_before(number, sequences, first_of);
  // A number before the first sequence's blocks repeats one of them.
  return {sequence, greater(number - first_of(sequence), 0)};
}

/// A block takes 128 rows of one head of K, V or Q.
extern "C" __global__ __launch_bounds__(
    kQuantizeThreads,
    kQuantize.head_dim > 128 || kQuantize.value_dim > 128
        ? 1
        : 2) void onepass_quantize(const __grid_constant__ QuantizeParams params) {
  __shared__ Rounders team;
  const Batch& batch = params.batch;
  const int kv_heads = batch.kv_heads();
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (params.step == QuantizeStep::kCentre) {
    return Column(params, block_index() / kv_heads, block_index() % kv_heads).find_centre();
  }

  const int key_jobs = params.scales.key_blocks.count * 2 * kv_heads;
  if (const int job = block_index() - key_jobs; job >= 0) {
    const int head = batch.heads.remainder(job);
    const auto [sequence, block] =
        locate(batch.heads.quotient(job), params.scales.query_blocks, batch.queries, batch.size);
    return Column(params, sequence, batch.group.quotient(head)).round_queries(head, block);
  }
  const int tensor_head = block_index() % (2 * kv_heads);
  const auto [sequence, block] =
      locate(block_index() / (2 * kv_heads), params.scales.key_blocks, batch.keys, batch.size);
  const Column column(params, sequence, tensor_head % kv_heads);
  if (!column.reads_block(block)) return;
  tensor_head < kv_heads ? column.round_keys(block, team) : column.round_values(block, team);
}

}  // namespace onepass::cuda
