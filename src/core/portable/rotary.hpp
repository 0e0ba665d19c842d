// Rotary embedding: pairs of a head's values are turned by the angles of the token's position.
#pragma once

#include "core/portable/row_team.hpp"

namespace onepass {

/// One position's angles. With none, it turns nothing.
struct Rotation {
  StridedRow cos;
  StridedRow sin;
  bool interleaved = false;

  /// The turned values of `row` from `column` on.
  template <typename Team>
  [[nodiscard]] Chunk<float> load_turned(const StridedRow& row, int column) const {
    Chunk<float> values = load_floats<Team>(row, column);
    if (column >= 2 * cos.size) return values;
    if (interleaved) {
      turn_neighbours<Team>(values, column);
    } else {
      turn_halves<Team>(values, row, column);
    }
    return values;
  }

 private:
  template <typename Team>
  void turn_neighbours(Chunk<float>& values, int column) const {
    constexpr int kPairs = kChunkValues / 2;
    const auto cosines = load_floats<Team, kPairs>(cos, column / 2);
    const auto sines = load_floats<Team, kPairs>(sin, column / 2);
    for (int i = 0; i < kChunkValues; i += 2) {
      if (!Team::kAligned && !cos.holds((column + i) / 2)) continue;
      const float x = values.at[i];
      const float y = values.at[i + 1];
      values.at[i] = x * cosines.at[i / 2] - y * sines.at[i / 2];
      values.at[i + 1] = y * cosines.at[i / 2] + x * sines.at[i / 2];
    }
  }

  /// A chunk lies in both halves only if the tables are not aligned.
  template <typename Team>
  void turn_halves(Chunk<float>& values, const StridedRow& row, int column) const {
    const int pairs = cos.size;
    const int first_half = column < pairs ? 0 : 1;
    const int last_half = !Team::kAligned && column + kChunkValues > pairs ? 1 : first_half;
    for (int half = first_half; half <= last_half; ++half) {
      const int first_pair = column - half * pairs;
      const auto partners = load_floats<Team>(row, first_pair + (1 - half) * pairs);
      const auto cosines = load_floats<Team>(cos, first_pair);
      const auto sines = load_floats<Team>(sin, first_pair);
      for (int i = 0; i < kChunkValues; ++i) {
        if (!Team::kAligned && !cos.holds(first_pair + i)) continue;
        const float partner = half == 0 ? -partners.at[i] : partners.at[i];
        values.at[i] = values.at[i] * cosines.at[i] + partner * sines.at[i];
      }
    }
  }
};

/// Tables with a token for each position. Their size is 0 if there is no rotary embedding.
struct RotaryTables {
  RowsView cos;
  RowsView sin;
  int positions = 0;
  bool interleaved = false;

  /// `first` cannot be validated on a GPU, so the position is forced into the tables.
  [[nodiscard]] constexpr Rotation at(Offset first, int token) const {
    const int row =
        lesser(static_cast<int>(clamped<Offset>(first, 0, positions)) + token, positions - 1);
    return {.cos = cos.row(0, row, 0), .sin = sin.row(0, row, 0), .interleaved = interleaved};
  }
};

}  // namespace onepass
