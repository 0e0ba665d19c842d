// A row's result over some of its keys, in the form in which warps and blocks pass it on: the
// unnormalised output, and then its `Statistics`.
#pragma once

#include "cuda/kernels/common/softmax.cuh"
#include "cuda/kernels/decode_config.cuh"
#include "cuda/kernels/decode_params.cuh"

namespace onepass::cuda {

template <int kCount>
struct alignas(4 * kCount) Floats {
  float value[kCount];
};

/// Neighbouring lanes swap pairs of one row, so that each has four columns in a row of these 16,
/// from `first_of_four()` on, and a quad's stores fill whole sectors.
template <int kColumns>
Floats<4> four_columns(Accumulator<kColumns>& matrix, int half, int first_column) {
  const bool is_odd = lane_index() % 2 != 0;
  Floats<4> four;
  unrolled<2>([&](int i) {
    const float left = matrix.at(half, first_column / 4 + i);
    const float right = matrix.at(half, first_column / 4 + 2 + i);
    const float others = from_lane_xor(is_odd ? left : right, 1);
    four.value[i] = is_odd ? others : left;
    four.value[2 + i] = is_odd ? right : others;
  });
  return four;
}

inline int first_of_four() { return lane_index() % 2 * 8 + lane_in_quad() / 2 * 4; }

template <int kColumns>
struct Record {
  static constexpr int kFours = kColumns / 4;

  Floats<4> fours[kFours];
  Statistics statistics;

  /// Every lane of the warp calls this, each for some columns of a record.
  /// `for_each_four(body)` calls `body(offset, values)` for the columns from `first + offset`.
  template <typename Fours>
  void store(bool enabled, Statistics own, int first, Fours for_each_four) {
    static_assert(sizeof(Record) == sizeof(float) * record_floats(kColumns));
    if (enabled && first == 0) statistics = own;
    Floats<4>* to = fours + first / 4;
    for_each_four([&](int offset, const Floats<4>& values) {
      if (enabled) to[offset / 4] = values;
    });
  }
};

/// The block's entry for a task's first piece, or for a later one.
inline Piece& left_piece(const PartialStore& store, bool is_first) {
  return store.left_pieces[(is_first ? 0 : block_count()) + block_index()];
}

/// Where warps that took other keys for the same rows leave their results, in shared memory. They
/// lie as `depth` layers of rows.
template <int kRecords, int kColumns>
class Handover {
 public:
  static constexpr int kMostLayers = kRecords / kWarpRows;

  [[nodiscard]] Record<kColumns>& at(int layer, int depth, int row) {
    return records_[row * depth + layer];
  }

  /// The team adds up the layers, each thread four columns of a row at a time. All lanes of a warp
  /// call `store(row, statistics, first_column, values)`, so `row` may be `rows` or more.
  template <typename Team, typename Store>
  void add_up(int rows, int depth, float to_bits, Store store) {
    constexpr unsigned kFours = Record<kColumns>::kFours;
#pragma unroll 1
    for (unsigned first = Team::warp() * kWarpThreads; first < rows * kFours;
         first += Team::size()) {
      const int row = static_cast<int>((first + lane_index()) / kFours);
      const int four = static_cast<int>((first + lane_index()) % kFours);
      const Record<kColumns>* layers = &at(0, depth, lesser(row, rows - 1));
      Statistics total;
      unrolled<kMostLayers>([&](int layer) {
        if (layer >= depth) return;
        total.reference = maximum(total.reference, layers[layer].statistics.reference);
      });
      Floats<4> sum{};
      unrolled<kMostLayers>([&](int layer) {
        if (layer >= depth) return;
        const Statistics part = layers[layer].statistics;
        const Floats<4> values = layers[layer].fours[four];
        const float weight = weight_of(part.reference, total.reference, to_bits);
        total.sum += part.sum * weight;
        unrolled<4>([&](int i) { sum.value[i] += values.value[i] * weight; });
      });
      store(row, total, 4 * four, sum);
    }
  }

 private:
  Record<kColumns> records_[kRecords];
};

}  // namespace onepass::cuda
