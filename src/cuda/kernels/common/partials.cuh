// The results of pieces, and their merging by whichever block finishes last or by the next kernel.
// No block ever waits for another.
#pragma once

#include "cuda/kernels/common/records.cuh"
#include "cuda/kernels/common/row_table.cuh"
#include "cuda/kernels/decode_params.cuh"

namespace onepass::cuda {

/// The first rows of a tile's members that are complete. It lies in shared memory.
template <int kTileRows>
struct Completed {
  unsigned char first_rows[kTileRows];
  int count;
  bool is_surely_last;  ///< See `Results::look_ahead`.
};

template <DecodeConfig kConfig>
class Results {
 public:
  Results(const DecodeParams& params, const Piece& piece, const RowOutputs* rows)
      : params_(params),
        planner_(params.planner),
        store_(params.partials),
        piece_(piece),
        rows_(rows) {}

  /// The warp writes some columns of its lanes' rows: as final if the piece is whole, or else to be
  /// merged. The arguments are those of `Record::store`.
  template <typename Fours>
  void store(int tile_row, Statistics statistics, int first, Fours for_each_four) const {
    const bool exists = tile_row < piece_.tile_rows() && rows_[tile_row].exists();
    if (!any_lane(exists)) return;
    if (any_lane(piece_.is_whole())) {
      const RowOutputs& row = rows_[exists ? tile_row : 0];
      const float factor =
          exists ? row.close(params_, statistics.reference, statistics.sum, first == 0) : 0;
      unsigned short* to = row.out(params_) + first;
      const int columns = exists ? params_.value_dim - first : 0;
      for_each_four([&](int offset, const Floats<4>& values) {
        store_final(to + offset, values, factor, offset < columns);
      });
    } else {
      record(exists ? own_record(tile_row) : 0).store(exists, statistics, first, for_each_four);
    }
  }

  /// One thread calls this while the piece runs. A sequence's shared keys are most often done
  /// before its own, and a block that sees so need not wait for the counter again at the end.
  void look_ahead(Completed<kConfig.tile_rows()>& completed) const {
    completed.is_surely_last = piece_.shares && phase() == Phase::kOwnKeys &&
                               piece_.teams.size() == 1 &&
                               load_in_order(counter_of(piece_.sequence.index)) == kTaskArrivals;
  }

  /// The team calls this once it has stored the piece's rows.
  template <typename Team>
  void merge_if_last(Completed<kConfig.tile_rows()>& completed) const {
    if (any_lane(piece_.is_whole())) return;
    if (store_.left_pieces != nullptr && !any_lane(piece_.shares)) {
      if (Team::rank() == 0) left_piece(store_, /*is_first=*/piece_.index == 0) = piece_;
      return;
    }
    if (Team::rank() == 0) completed.count = 0;
    Team::sync();
    const int first_row = Team::rank() * member_rows();
    if (first_row < piece_.tile_rows() && rows_[first_row].sequence >= 0 &&
        arrive(first_row, completed.is_surely_last)) {
      completed.first_rows[fetch_and_increment_shared(&completed.count)] = first_row;
    }
    Team::sync();
    const unsigned rows = uniform(member_rows());
    const unsigned tasks = uniform(completed.count) * rows;
#pragma unroll 1
    for (unsigned task = Team::warp(); task < tasks; task += Team::size() / kWarpThreads) {
      const unsigned member = task < rows ? 0 : task / rows;
      const int row = static_cast<int>(task - member * rows);
      merge(rows_[completed.first_rows[member] + row], row);
    }
  }

  /// The warp merges one row, four columns of every 128 in each lane. The pieces go in a fixed
  /// order, and each lane works out the place and the weight of one.
  void merge(const RowOutputs& outputs, int row) const {
    if (!any_lane(outputs.exists())) return;
    Ledger shared{};
    Ledger own = own_ledger(0);
    if (piece_.shares) {
      shared = ledger_of(outputs.sequence, Phase::kSharedKeys);
      own = ledger_of(outputs.sequence, Phase::kOwnKeys);
    }

    const float to_bits = params_.scores.to_bits;
    const int count = uniform(shared.count + own.count);
    Statistics total;
    Floats<4> output[kChunks]{};
    const auto column = [](int chunk) { return chunk * kWarpColumns + 4 * lane_index(); };
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      // Lanes past the last piece load it again, and give it no weight.
      const int index = lesser(first + lane_index(), count - 1);
      const bool is_shared = index < shared.count;
      const int place =
          is_shared ? record_of(outputs.sequence, Phase::kSharedKeys, shared, index, row)
                    : record_of(outputs.sequence, Phase::kOwnKeys, own, index - shared.count, row);
      Statistics part = record(place).statistics;
      Floats<4> values[kBatch][kChunks];
      unrolled<kBatch>([&](int i) {
        const Record<kColumns>& from = record(from_lane(place, i));
        unrolled<kChunks>([&](int chunk) {
          values[i][chunk] = from.fours[lesser(column(chunk), kColumns - 4) / 4];
        });
      });
      if (lane_index() >= lesser(count - first, kBatch)) part = {};

      const float raised = maximum(total.reference, warp_maximum(part.reference));
      const float kept = weight_of(total.reference, raised, to_bits);
      const float weight = weight_of(part.reference, raised, to_bits);
      total = {.reference = raised, .sum = total.sum * kept + warp_sum(part.sum * weight)};
      unrolled<kBatch>([&](int i) {
        const float factor = from_lane(weight, i);
        unrolled<4 * kChunks>([&](int j) {
          float& x = output[j / 4].value[j % 4];
          x = (i == 0 ? x * kept : x) + factor * values[i][j / 4].value[j % 4];
        });
      });
    }

    const float factor = outputs.close(params_, total.reference, total.sum, lane_index() == 0);
    unrolled<kChunks>([&](int chunk) {
      store_final(outputs.out(params_) + column(chunk), output[chunk], factor,
                  column(chunk) < params_.value_dim);
    });
  }

 private:
  static constexpr int kColumns = kConfig.value_dim;
  static constexpr int kWarpColumns = 4 * kWarpThreads;
  static constexpr int kChunks = ceil_div(kColumns, kWarpColumns);
  static constexpr int kBatch = 16 / kChunks;  ///< Records that are loaded at once.
  /// The pieces of a task add up to this, however many there are.
  static constexpr unsigned kTaskArrivals = 1024;

  /// Where the pieces of one phase of a row's keys are.
  struct alignas(16) Ledger {
    int first_team;
    int count;
    int first_row;
  };

  static void store_final(unsigned short* to, const Floats<4>& values, float factor, bool enabled) {
    const auto pair = [&](int i) {
      return narrow_pair<kConfig.dtype>(values.value[i] * factor, values.value[i + 1] * factor);
    };
    store_global(to, Words<2>{pair(0), pair(2)}, enabled);
  }

  [[nodiscard]] Phase phase() const {
    return piece_.member_rows > 0 ? Phase::kSharedKeys : Phase::kOwnKeys;
  }

  /// A tile of own keys counts as one member.
  [[nodiscard]] int member_rows() const {
    return piece_.member_rows > 0 ? piece_.member_rows : piece_.rows.size();
  }

  // The layout of `PartialStore`, in records.

  [[nodiscard]] Record<kColumns>& record(int index) const {
    return reinterpret_cast<Record<kColumns>*>(store_.records)[index];
  }

  [[nodiscard]] int worker_of(int team) const {
    return team * planner_.team_size + planner_.team_size.remainder(block_index());
  }

  [[nodiscard]] int member_slot(int sequence) const {
    return sequence * planner_.passes * planner_.team_size + piece_.column;
  }

  [[nodiscard]] int ledger(int sequence, Phase phase) const {
    return store_.members +
           (2 * member_slot(sequence) + static_cast<int>(phase)) * (1 + store_.member_rows);
  }

  [[nodiscard]] Ledger& ledger_of(int sequence, Phase phase) const {
    return reinterpret_cast<Ledger&>(record(ledger(sequence, phase)));
  }

  /// The record of one member's `row` in piece `index` of a phase.
  [[nodiscard]] int record_of(int sequence, Phase phase, const Ledger& pieces, int index,
                              int row) const {
    const int worker = worker_of(pieces.first_team + index);
    if (index == 0)
      return (piece_.shares ? ledger(sequence, phase) + 1 : worker * store_.own_rows) + row;
    if (phase == Phase::kOwnKeys) return store_.continuing_own + worker * store_.own_rows + row;
    return store_.continuing_shared + worker * kConfig.tile_rows() + pieces.first_row + row;
  }

  [[nodiscard]] Ledger own_ledger(int first_row) const {
    return {piece_.teams.begin, piece_.teams.size(), first_row};
  }

  [[nodiscard]] int own_record(int tile_row) const {
    const int row = piece_.member_rows > 0 ? tile_row % piece_.member_rows : tile_row;
    return record_of(rows_[tile_row].sequence, phase(), own_ledger(tile_row - row), piece_.index,
                     row);
  }

  [[nodiscard]] unsigned* counter_of(int sequence) const {
    return store_.arrivals +
           (piece_.shares ? block_count() + member_slot(sequence) : worker_of(piece_.teams.begin));
  }

  /// Returns true if this was the last piece of the member that starts at `first_row`.
  [[nodiscard]] bool arrive(int first_row, bool is_surely_last) const {
    const int sequence = rows_[first_row].sequence;
    if (piece_.shares && piece_.index == 0) {
      ledger_of(sequence, phase()) = own_ledger(first_row);
    }
    unsigned* counter = counter_of(sequence);
    const unsigned own = piece_.index == 0 ? kTaskArrivals - (piece_.teams.size() - 1) : 1;
    const bool is_last = is_surely_last || fetch_and_add_in_order(counter, own) + own ==
                                               (piece_.shares ? 2 : 1) * kTaskArrivals;
    if (is_last) *counter = 0;
    return is_last;
  }

  const DecodeParams& params_;
  const SplitPlanner& planner_;
  const PartialStore& store_;
  const Piece& piece_;
  const RowOutputs* rows_;
};

}  // namespace onepass::cuda
