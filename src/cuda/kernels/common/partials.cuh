// Results over part of a row's keys, and their merging by whichever block finishes last.
#pragma once

#include "cuda/kernels/common/row_table.cuh"
#include "cuda/kernels/decode_params.cuh"

namespace onepass::cuda {

template <int kCount>
struct alignas(4 * kCount) Floats {
  float value[kCount];
};

/// Evenly spaced records, in shared or global memory.
struct Records {
  const float* first = nullptr;
  int stride = 0;
  int count = 0;
};

/// Four columns of one row's output, in the softmax's terms.
struct Partial {
  Floats<4> output{};
  float reference = -kInfinity;
  float sum = 0;

  /// Adds the records in their order. `kBatch` of them are loaded at once.
  template <int kBatch>
  void absorb(const Records& records, int column, int columns, float to_bits) {
#pragma unroll 1
    for (int begin = 0; begin < records.count; begin += kBatch) {
      Partial parts[kBatch];
      unrolled<kBatch>([&](int index) {
        if (begin + index >= records.count) return;
        parts[index].load(records.first + (begin + index) * records.stride, column, columns);
      });
      absorb(parts, to_bits);
    }
  }

  template <int kCount>
  void absorb(const Partial (&parts)[kCount], float to_bits) {
    Partial total{.reference = reference};
    unrolled<kCount>(
        [&](int i) { total.reference = maximum(total.reference, parts[i].reference); });
    const float base = total.reference == -kInfinity ? 0 : total.reference;
    total.add(*this, power_of_two((reference - base) * to_bits));
    unrolled<kCount>(
        [&](int i) { total.add(parts[i], power_of_two((parts[i].reference - base) * to_bits)); });
    *this = total;
  }

  void store(float* record, int column, int columns) const {
    reinterpret_cast<Floats<4>&>(record[column]) = output;
    if (column == 0) store_statistics(record, columns, reference, sum);
  }

  static void store_statistics(float* record, int columns, float reference, float sum) {
    reinterpret_cast<Statistics&>(record[columns]) = {reference, sum};
  }

  struct alignas(8) Statistics {
    float reference;
    float sum;
  };

  void load(const float* record, int column, int columns) {
    output = reinterpret_cast<const Floats<4>&>(record[column]);
    const auto statistics = reinterpret_cast<const Statistics&>(record[columns]);
    reference = statistics.reference;
    sum = statistics.sum;
  }

  void add(const Partial& other, float weight) {
    unrolled<4>([&](int index) { output.value[index] += weight * other.output.value[index]; });
    sum += weight * other.sum;
  }
};

/// Writes four columns of a row whose keys are all in `total`.
template <DType kType>
void store_final(const DecodeParams& params, const RowOutputs& row, int column,
                 const Partial& total) {
  const float factor = row.close(params, total.reference, total.sum, column == 0);
  const float* x = total.output.value;
  store_global(row.out(params) + column,
               Words<2>{narrow_pair<kType>(x[0] * factor, x[1] * factor),
                        narrow_pair<kType>(x[2] * factor, x[3] * factor)},
               column < params.value_dim);
}

/// The layout of `PartialStore`, and the count that tells a block that it is the last. No block
/// ever waits for another.
template <DecodeConfig kConfig>
class Partials {
 public:
  static constexpr int kColumns = kConfig.value_dim;
  static constexpr int kRecord = record_floats(kColumns);

  /// The first rows of the tile's members that are complete. It lies in shared memory.
  struct Completed {
    unsigned char first_rows[kConfig.tile_rows()];
    int count;
  };

  Partials(const DecodeParams& params, const Piece& piece, const RowOutputs* rows)
      : params_(params),
        planner_(params.planner),
        store_(params.partials),
        piece_(piece),
        rows_(rows) {}

  /// Where a row of the tile goes, unless the piece is whole.
  [[nodiscard]] float* record(int row) const {
    if (piece_.index > 0) return continuing(phase(), block_index(), row);
    if (!piece_.shares) return opening(block_index(), row);
    const int member = row / member_rows();
    return ledger(sequence_of(member), phase()) + (1 + row - member * member_rows()) * kRecord;
  }

  /// The team calls this once it has written the piece's records.
  template <typename Team>
  void arrive_and_merge(Completed& completed) const {
    if (Team::rank() == 0) completed.count = 0;
    Team::sync();
    const int first_row = Team::rank() * member_rows();
    if (first_row < piece_.tile_rows() && rows_[first_row].exists() &&
        arrive(sequence_of(Team::rank()), first_row)) {
      completed.first_rows[fetch_and_increment_shared(&completed.count)] = first_row;
    }
    Team::sync();
#pragma unroll 1
    for (int index = 0; index < completed.count; ++index) merge<Team>(completed.first_rows[index]);
  }

 private:
  /// Where the later pieces of one phase of a member's keys are.
  struct Ledger {
    int first_team;
    int count;
    int first_row;
  };

  /// The pieces of a task add up to this, however many there are.
  static constexpr unsigned kTaskArrivals = 1024;

  [[nodiscard]] Phase phase() const {
    return piece_.member_rows > 0 ? Phase::kSharedKeys : Phase::kOwnKeys;
  }

  /// A tile of own keys counts as one member.
  [[nodiscard]] int member_rows() const {
    return piece_.member_rows > 0 ? piece_.member_rows : piece_.rows.size();
  }

  [[nodiscard]] int sequence_of(int member) const {
    return piece_.member_rows > 0 ? planner_.plan.member(piece_.rows.begin + member)
                                  : piece_.sequence.index;
  }

  [[nodiscard]] int worker_of(int team) const {
    return team * planner_.team_size + planner_.team_size.remainder(block_index());
  }

  [[nodiscard]] int member_slot(int sequence) const {
    return sequence * planner_.passes * planner_.team_size + piece_.column;
  }

  [[nodiscard]] int rows_of(Phase phase) const {
    return phase == Phase::kOwnKeys ? store_.own_rows : kConfig.tile_rows();
  }

  [[nodiscard]] float* opening(int worker, int row) const {
    return store_.opening + (worker * store_.own_rows + row) * kRecord;
  }

  [[nodiscard]] float* continuing(Phase phase, int worker, int row) const {
    float* first = phase == Phase::kOwnKeys ? store_.continuing_own : store_.continuing_shared;
    return first + (worker * rows_of(phase) + row) * kRecord;
  }

  [[nodiscard]] float* ledger(int sequence, Phase phase) const {
    const Offset slot = 2 * member_slot(sequence) + static_cast<int>(phase);
    return store_.members + slot * (1 + store_.member_rows) * kRecord;
  }

  /// Returns true if this was the last piece of the sequence's rows.
  [[nodiscard]] bool arrive(int sequence, int first_row) const {
    if (piece_.shares && piece_.index == 0) {
      *reinterpret_cast<Ledger*>(ledger(sequence, phase())) = {piece_.teams.begin,
                                                               piece_.teams.size(), first_row};
    }
    unsigned* counter = store_.arrivals + (piece_.shares ? block_count() + member_slot(sequence)
                                                         : worker_of(piece_.teams.begin));
    const unsigned own = piece_.index == 0 ? kTaskArrivals - (piece_.teams.size() - 1) : 1;
    const bool is_last =
        fetch_and_add_in_order(counter, own) + own == (piece_.shares ? 2 : 1) * kTaskArrivals;
    if (is_last) *counter = 0;
    return is_last;
  }

  template <typename Team>
  void merge(int first_row) const {
    const int sequence = piece_.shares ? sequence_of(first_row / member_rows()) : 0;
#pragma unroll 1
    for (int task = Team::rank(); task < member_rows() * (kColumns / 4); task += Team::size()) {
      const int row = task / (kColumns / 4);
      const int column = task % (kColumns / 4) * 4;
      if (!rows_[first_row + row].exists()) continue;
      Partial total;
#pragma unroll 1
      for (int part = piece_.shares ? 0 : 1; part < 2; ++part) {
        const auto phase = static_cast<Phase>(part);
        Ledger pieces{piece_.teams.begin, piece_.teams.size(), 0};
        const float* first = opening(worker_of(piece_.teams.begin), row);
        if (piece_.shares) {
          pieces = *reinterpret_cast<const Ledger*>(ledger(sequence, phase));
          first = ledger(sequence, phase) + (1 + row) * kRecord;
        }
        Partial opener[1];
        opener[0].load(first, column, kColumns);
        total.absorb<kMergeBatch>(
            {.first = continuing(phase, worker_of(pieces.first_team + 1), pieces.first_row + row),
             .stride = planner_.team_size * rows_of(phase) * kRecord,
             .count = pieces.count - 1},
            column, kColumns, params_.scores.to_bits);
        total.absorb(opener, params_.scores.to_bits);
      }
      store_final<kConfig.dtype>(params_, rows_[first_row + row], column, total);
    }
  }

  static constexpr int kMergeBatch = 16;

  const DecodeParams& params_;
  const SplitPlanner& planner_;
  const PartialStore& store_;
  const Piece& piece_;
  const RowOutputs* rows_;
};

}  // namespace onepass::cuda
