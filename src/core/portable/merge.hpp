// A validated merge of partial results, and the work of one row in it.
#pragma once

#include "core/portable/divisor.hpp"
#include "core/portable/row_team.hpp"

namespace onepass {

struct ResultView {
  RowsView out;
  HeadsView lse;
};

struct Merge {
  /// The parts travel in a kernel's parameters, which have 4 KiB.
  static constexpr int kMaxParts = 32;

  int rows = 0;  ///< Over all batch entries, tokens and heads.
  Divisor tokens = 1;
  Divisor heads = 1;
  int part_count = 0;
  ResultView merged;
  ResultView parts[kMaxParts];

  [[nodiscard]] bool is_aligned() const {
    bool aligned = merged.out.is_aligned();
    for (int part = 0; part < part_count; ++part) aligned &= parts[part].out.is_aligned();
    return aligned;
  }

  /// A lane writes only values that it alone has read, so `merged` may be one of the parts.
  template <typename Team>
  void merge_row(const Team& team, int row) const {
    constexpr float kInfinite = float_from_bits(0x7f800000U);
    const int head = heads.remainder(row);
    const int token = tokens.remainder(heads.quotient(row));
    const int entry = tokens.quotient(heads.quotient(row));
    const auto for_parts_with_keys = [&](const auto& action) {
      for (int part = 0; part < part_count; ++part) {
        const float lse = *parts[part].lse.row<float>(entry, token, head);
        // FlashAttention-2 marks a row without keys by +inf.
        if (lse != -kInfinite && lse != kInfinite) action(parts[part].out, lse);
      }
    };

    float highest = -kInfinite;
    for_parts_with_keys([&](const RowsView&, float lse) { highest = greater(highest, lse); });
    float total = 0;
    for_parts_with_keys([&](const RowsView&, float lse) { total += Team::exp(lse - highest); });

    for_own_chunks(team, merged.out.size, [&](int column) {
      Chunk<float> sum;
      for_parts_with_keys([&](const RowsView& out, float lse) {
        const Chunk<float> values = load_floats<Team>(out.row(entry, token, head), column);
        const float weight = Team::exp(lse - highest) / total;
        for (int i = 0; i < kChunkValues; ++i) sum.at[i] += weight * values.at[i];
      });
      store_floats<Team>(merged.out.row(entry, token, head), column, sum);
    });

    team.sync();  // Every lane reads the LSE that this may overwrite.
    if (team.rank() == 0) *merged.lse.row<float>(entry, token, head) = highest + Team::log(total);
  }
};

}  // namespace onepass
