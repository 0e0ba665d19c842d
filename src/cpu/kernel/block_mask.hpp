// What up to `kSlabRows` query rows see of a block of keys. Causal masks, windows, patterns and a
// bias of -inf all become one set of keys for each row, and so does dropout.
#pragma once

#include <algorithm>
#include <bit>
#include <span>

#include "core/call.hpp"
#include "cpu/kernel/conversions.hpp"
#include "cpu/kernel/words.hpp"
#include "cpu/patterns.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// From the first member of a set that is not empty to its last, widened to multiples of `step`.
inline Range hull_of(KeySet members, int step) {
  return {std::countr_zero(members) / step * step,
          round_up(kBlockKeys - std::countl_zero(members), step)};
}

class BlockMask {
 public:
  BlockMask() {}  // NOLINT(modernize-use-equals-default): the union deletes the default one.

  /// No row is padding.
  void start(const Call& call, std::span<const QueryRow> rows) {
    call_ = &call;
    count_ = static_cast<int>(rows.size());
    tile_row_count_ = 0;
    Visibility::Reach reach{.any = {.begin = kMaxTokens}, .all = {.end = kMaxTokens}};
    Range keys;
    for (int i = 0; i < count_; ++i) {
      const auto [sequence, token, head] = rows[i];
      const bool same_token =
          i > 0 && rows[i - 1].sequence == sequence && rows[i - 1].token == token;
      if (!same_token) {
        keys = call.visibility.keys_of(*sequence, token);
        reach.any = {lesser(reach.any.begin, keys.begin), greater(reach.any.end, keys.end)};
        reach.all = {greater(reach.all.begin, keys.begin), lesser(reach.all.end, keys.end)};
      }
      // Field by field: GCC would build a whole row on the stack, and stall in copying it.
      Row& row = rows_[i];
      row.place = {sequence->index, head, token, 0, call.visibility.position(*sequence, token)};
      row.keys = keys;
      row.bias_slope = call.bias_slope(head);
      row.repeats = same_token && share_a_mask(rows[i - 1].head, head);
      if (call.sparsity)
        note_tile_row(call.sparsity->tiles.sheet(*sequence, head).row(token / kTileQueries));
    }
    reach_ = reach;
  }

  /// Works out what the rows see of `keys`, which lie in the block from `first_key`.
  void look_at(int first_key, Range keys) {
    first_key_ = first_key;
    candidates_ = key_set(keys, first_key) & key_set(reach_.any, first_key);
    has_bias_ = false;
    const Coverage coverage = candidates_ == 0 ? Coverage::kHidden : pattern_coverage();
    any_ = coverage == Coverage::kHidden ? 0 : candidates_;
    all_ = any_ & key_set(reach_.all, first_key);
    is_uniform_ = any_ == 0 || (all_ == any_ && coverage == Coverage::kFull && !call_->bias);
    if (is_uniform_) return;

    any_ = 0;
    for (int i = 0; i < count_; ++i) {
      seen_[i] = rows_[i].repeats ? seen_[i - 1] : seen_by(rows_[i], coverage);
      any_ |= seen_[i];
      all_ &= seen_[i];
    }
  }

  [[nodiscard]] int rows() const { return count_; }
  [[nodiscard]] int first_key() const { return first_key_; }
  [[nodiscard]] const Place& place(int row) const { return rows_[row].place; }

  [[nodiscard]] KeySet seen(int row) const { return is_uniform_ ? any_ : seen_[row]; }
  [[nodiscard]] KeySet seen_by_any() const { return any_; }
  /// Whether some row does not see some of `keys`, which count from the block's first.
  [[nodiscard]] bool hides_any_of(Range keys) const { return (key_set(keys, 0) & ~all_) != 0; }

  /// Whether the bias of a key that is seen is not 0.
  [[nodiscard]] bool has_bias() const { return has_bias_; }

  /// The bias of the block's `keys`, which are whole vectors, in their places of `to`.
  void read_bias(int row, Range keys, float* to) const {
    const Place& at = rows_[row].place;
    const std::byte* entries = bias_row(at);
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      store(to + key, load_bias(entries, first_key_ + key) * rows_[row].bias_slope);
    }
  }

  /// The keys of the block that dropout keeps.
  [[nodiscard]] KeySet kept(int row) const {
    constexpr int kSpacing = DropoutStream::kSpacing;
    constexpr int kDraws = kBlockKeys / 2;
    const Place& at = rows_[row].place;
    const DropoutStream stream(call_->dropout, at.batch * call_->batch.heads + at.head);
    const bool is_second = (at.query & kSpacing) != 0;
    // The draws do not depend on each other, so the compiler puts them in vectors.
    int keeps[2][kDraws];
    for (int draw = 0; draw < kDraws; ++draw) {
      const int key = first_key_ + (draw & ~(kSpacing - 1)) + draw;
      const auto [words] = stream.square(at.query & ~kSpacing, key);
      const DropoutStream::Square own{{is_second ? words[1] : words[0]}};
      keeps[0][draw] = stream.keeps(own, 0, 0) ? -1 : 0;
      keeps[1][draw] = stream.keeps(own, 0, 1) ? -1 : 0;
    }
    return spread_bytes(keeps[0]) | spread_bytes(keeps[1]) << kSpacing;
  }

 private:
  struct Row {
    Place place;
    Range keys;
    float bias_slope;
    bool repeats;  ///< It sees what the row before does.
  };

  /// The 32 answers as bits, in the even bytes of the result.
  static KeySet spread_bytes(const int* answers) {
    KeySet bits = 0;
    for (int i = 0; i < 32; i += kLanes) bits |= KeySet{lanes_where(load<Ints>(answers + i))} << i;
    bits = (bits | bits << 16) & 0x0000ffff0000ffffU;
    return (bits | bits << 8) & 0x00ff00ff00ff00ffU;
  }

  [[nodiscard]] bool share_a_mask(int head, int other_head) const {
    if (call_->bias && call_->bias.size(-3) > 1) return false;
    if (!call_->sparsity) return true;
    const Divisor& group = call_->sparsity->tiles.head_group;
    return group.quotient(head) == group.quotient(other_head);
  }

  void note_tile_row(TileRow row) {
    for (int i = tile_row_count_ - 1; i >= 0; --i) {
      if (tile_rows_[i].words == row.words) return;
    }
    tile_rows_[tile_row_count_++] = row;
  }

  [[nodiscard]] Coverage pattern_coverage() const {
    if (tile_row_count_ == 0) return Coverage::kFull;
    const unsigned tile = first_key_ / kTileKeys;
    for (int i = 1; i < tile_row_count_; ++i) {
      if (tile_rows_[i][tile] != tile_rows_[0][tile]) return Coverage::kPartial;
    }
    return tile_rows_[0][tile];
  }

  KeySet seen_by(const Row& row, Coverage coverage) {
    KeySet seen = candidates_ & key_set(row.keys, first_key_);
    if (seen != 0 && call_->sparsity && coverage == Coverage::kPartial) {
      Place first = row.place;
      first.key = first_key_;
      seen = keys_seen(call_->sparsity->pattern, first, seen);
    }
    if (seen == 0 || !call_->bias) return seen;

    const std::byte* entries = bias_row(row.place);
    const Range keys = hull_of(seen, kLanes);
    KeySet biased = 0;
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      const Floats bias = load_bias(entries, first_key_ + key);
      seen &= ~(KeySet{lanes_where(bias == -kInfinity)} << key);
      biased |= KeySet{lanes_where(bias != 0)} << key;
    }
    has_bias_ = has_bias_ || (biased & seen) != 0;
    return seen;
  }

  [[nodiscard]] const std::byte* bias_row(const Place& at) const {
    return &call_->bias.at<std::byte>(at.batch, at.head, at.query, 0);
  }

  [[nodiscard]] Floats load_bias(const std::byte* row, int key) const {
    const Table& bias = call_->bias;
    const Offset stride = bias.byte_strides[Table::kRank - 1];
    if (key + kLanes <= bias.size(-1)) {
      const std::byte* from = row + key * stride;
      if (bias.dtype == DType::kFloat16 && stride == 2) return load_widened<DType::kFloat16>(from);
      if (bias.dtype == DType::kBFloat16 && stride == 2)
        return load_widened<DType::kBFloat16>(from);
      if (bias.dtype == DType::kFloat32 && stride == 4) return load(from);
    }
    return gather_bias(row, key);
  }

  [[nodiscard, gnu::noinline]] Floats gather_bias(const std::byte* row, int key) const {
    const Table& bias = call_->bias;
    float values[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const Offset column = lesser(key + lane, bias.size(-1) - 1);
      values[lane] = read_float(row + column * bias.byte_strides[Table::kRank - 1], bias.dtype, 0);
    }
    return load(values);
  }

  const Call* call_;
  union {  // Clearing them all would be a tenth of a short call.
    Row rows_[kSlabRows];
  };
  TileRow tile_rows_[kSlabRows];  ///< Those of the pattern's map that the rows lie in.
  Visibility::Reach reach_;
  int count_;
  int tile_row_count_;

  // Of the latest block.
  KeySet seen_[kSlabRows];  ///< Unless it is uniform.
  KeySet candidates_;
  KeySet any_;
  KeySet all_;
  int first_key_;
  bool is_uniform_;
  bool has_bias_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
