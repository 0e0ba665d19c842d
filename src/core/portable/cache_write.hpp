// A validated write to a cache, by slots or by appending, and the work of one token in it.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/quantize.hpp"
#include "core/portable/rotary.hpp"

namespace onepass {

/// A row of the caller's k, v or q, over all its heads.
struct NewToken {
  Slot source;
  int sequence = -1;  ///< -1 for the rows of a packed tensor that are in no sequence.
  int index = 0;      ///< In its sequence.
};

/// The way of k or v into its cache, or of q into its turned copy.
struct Transfer {
  RowsView from;
  RowsView to;
  Sequences rows;
  Divisor entry_tokens = 1;
  int tokens = 0;  ///< Over all batch entries.
  int heads = 0;
  PerHeadView descale;
  HeadsView scales;
  bool is_cached = true;
  bool is_turned = false;
  bool is_fixed = false;  ///< Every token is turned as its sequence's first.

  [[nodiscard]] constexpr NewToken token(int number, int sequences) const {
    const Slot source{.entry = entry_tokens.quotient(number),
                      .token = entry_tokens.remainder(number)};
    if (!rows.starts) return {.source = source, .sequence = source.entry, .index = source.token};

    // The first start after this row. Starts out of order give a wrong one, but one in range.
    Range search{.end = sequences + 1};
    while (!search.empty()) {
      const int middle = search.begin + search.size() / 2;
      if (rows.start(middle) <= number) {
        search.begin = middle + 1;
      } else {
        search.end = middle;
      }
    }
    if (search.begin == 0 || search.begin > sequences) return {.source = source};
    const int sequence = search.begin - 1;
    return {.source = source, .sequence = sequence, .index = number - rows.start(sequence)};
  }
};

/// Where new tokens go. Indices on a GPU cannot be validated, and a token with a bad one gets no
/// place: clamping it, as readers do, would overwrite another sequence.
struct Placement {
  IndexView slots;  ///< If there are slots, only they and `pages` count.
  IndexView lengths;
  IndexView batch_indices;
  Pages pages;
  int entries = 0;  ///< Batch entries of the cache, or rows of the page table.
  /// Positions before this one, over all ranks, fit in a batch entry.
  int end_position = 0;
  Divisor world_size = 1;
  int rank = 0;

  /// Its entry is negative if the token is not stored.
  [[nodiscard]] constexpr Slot slot_of(const NewToken& token) const {
    if (slots) {
      const Offset slot = slots[token.index];
      if (slot < 0 || slot >= Offset{pages.count} * pages.size) return nowhere();
      const auto number = static_cast<int>(slot);
      return {.entry = pages.size.quotient(number), .token = pages.size.remainder(number)};
    }
    if (token.sequence < 0) return nowhere();
    const Offset length = lengths[token.sequence];
    const Offset entry = batch_indices ? batch_indices[token.sequence] : token.sequence;
    if (length < 0 || length >= end_position - token.index || entry < 0 || entry >= entries) {
      return nowhere();
    }
    const int position = static_cast<int>(length) + token.index;
    if (world_size.remainder(position) != rank) return nowhere();
    return slot_in(static_cast<int>(entry), world_size.quotient(position));
  }

  /// How many of the first `positions` positions are this rank's.
  [[nodiscard]] constexpr int rows_before(int positions) const {
    return world_size.pieces(greater(positions - rank, 0));
  }

  [[nodiscard]] constexpr int length_after(int sequence, int new_tokens) const {
    const Offset length = lengths[sequence];
    if (length < 0) return 0;
    if (length >= end_position - new_tokens) return rows_before(end_position);
    return rows_before(static_cast<int>(length) + new_tokens);
  }

 private:
  static constexpr Slot nowhere() { return {.entry = -1}; }

  [[nodiscard]] constexpr Slot slot_in(int entry, int row) const {
    if (!pages) return {.entry = entry, .token = row};
    const Offset page = pages.row(entry)[pages.size.quotient(row)];
    if (page < 0 || page >= pages.count) return nowhere();
    return {.entry = static_cast<int>(page), .token = pages.size.remainder(row)};
  }
};

struct CacheWrite {
  static constexpr int kTransfers = 3;

  Transfer transfers[kTransfers];  ///< Of k, v and q.
  int sequences = 0;
  Placement placement;
  RotaryTables rotary;
  IndexView rotary_positions;
  int* new_lengths = nullptr;  ///< Null for a write by slots.
  Offset new_lengths_stride = 0;

  [[nodiscard]] bool is_aligned() const {
    bool aligned = rotary.cos.is_aligned() && rotary.sin.is_aligned();
    for (const Transfer& each : transfers)
      aligned &= each.from.is_aligned() && each.to.is_aligned();
    return aligned;
  }

  constexpr void write_length(int sequence) const {
    new_lengths[sequence * new_lengths_stride] =
        placement.length_after(sequence, transfers[0].rows[sequence].length);
  }

  /// Moves every `head_step`th head of a token, from `first_head` on.
  template <typename Team>
  void write_token(const Team& team, const Transfer& transfer, int number, int first_head,
                   int head_step) const {
    const NewToken token = transfer.token(number, sequences);
    const Slot target = transfer.is_cached ? placement.slot_of(token) : token.source;
    if (target.entry < 0) return;
    Rotation rotation;
    if (transfer.is_turned && token.sequence >= 0) {
      rotation = rotary.at(rotary_positions[token.sequence], transfer.is_fixed ? 0 : token.index);
    }
    for (int head = first_head; head < transfer.heads; head += head_step) {
      write_row(team, transfer, rotation, token, target, head);
    }
  }

 private:
  template <typename Team>
  static void write_row(const Team& team, const Transfer& transfer, const Rotation& rotation,
                        const NewToken& token, Slot target, int head) {
    const StridedRow from = transfer.from.row(token.source.entry, token.source.token, head);
    const StridedRow to = transfer.to.row(target.entry, target.token, head);
    const float descale = transfer.descale ? transfer.descale.at(token.sequence, head) : 1;

    // Reading the row twice serves any head size, and the second time it is in the first cache.
    IntegerScale scale;
    if (transfer.scales.data != nullptr) {
      unsigned key = 0;
      for_own_chunks(team, from.size, [&](int column) {
        const Chunk<float> values = rotation.load_turned<Team>(from, column);
        for (const float value : values.at) key = greater(key, IntegerScale::key_of(value));
      });
      scale = IntegerScale(to.dtype, team.greatest(key));
      if (team.rank() == 0) {
        *transfer.scales.row<float>(target.entry, target.token, head) = scale.value();
      }
    }

    for_own_chunks(team, from.size, [&](int column) {
      const Chunk<float> values = rotation.load_turned<Team>(from, column);
      if (!is_narrow(to.dtype)) return store_floats<Team>(to, column, values);
      if (to.dtype == DType::kFloat8) return store_float8<Team>(to, column, values, descale);
      if (to.dtype == DType::kInt8) return store_int8<Team>(to, column, values, scale);
      store_int4<Team>(to, column, values, scale);
    });
  }
};

}  // namespace onepass
