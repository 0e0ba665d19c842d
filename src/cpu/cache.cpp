#include "cpu/cache.hpp"

#include <cmath>

#include "core/elements.hpp"
#include "cpu/one_thread.hpp"

namespace onepass::cpu {
namespace {

/// Fewer values than this take less time than waking the threads.
constexpr Offset kValuesWorthSharing = 1 << 15;

/// With the arithmetic that row_team.hpp asks of a team.
template <bool kIsAligned>
struct OneLane : OneThread {
  static constexpr bool kAligned = kIsAligned;

  static void widen_float16_pair(unsigned pair, float& first, float& second) {
    first = widen_float16(pair & 0xffffU);
    second = widen_float16(pair >> 16);
  }

  template <DType kType>
  static unsigned narrow_pair(float first, float second) {
    constexpr auto kNarrow = kType == DType::kBFloat16 ? narrow_bfloat16 : narrow_float16;
    return kNarrow(first) | unsigned{kNarrow(second)} << 16;
  }

  static unsigned narrow_float8_pair(float first, float second) {
    return narrow_float8(first) | unsigned{narrow_float8(second)} << 8;
  }

  static float exp(float x) { return std::exp(x); }
  static float log(float x) { return std::log(x); }
};

/// Calls `action(lane, item)` for each of `items` items, which hold `values` values each.
template <typename Action>
void for_items(int items, Offset values, bool aligned, const Team& team, const Action& action) {
  const int grain = static_cast<int>(ceil_div(kValuesWorthSharing, greater<Offset>(values, 1)));
  team.share(ceil_div(items, grain), [&](Offset part, Scratch&) {
    const int first = static_cast<int>(part) * grain;
    for (int item = first; item < first + lesser(grain, items - first); ++item) {
      if (aligned) {
        action(OneLane<true>{}, item);
      } else {
        action(OneLane<false>{}, item);
      }
    }
  });
}

}  // namespace

void write_cache(const CacheWrite& write, const Team& team) {
  for (const Transfer& transfer : write.transfers) {
    for_items(transfer.tokens, Offset{transfer.heads} * transfer.from.size, write.is_aligned(),
              team, [&](auto lane, int token) {
                write.write_token(lane, transfer, token, /*first_head=*/0, /*head_step=*/1);
              });
  }
  if (write.new_lengths == nullptr) return;
  for (int sequence = 0; sequence < write.sequences; ++sequence) write.write_length(sequence);
}

void merge(const Merge& merge, const Team& team) {
  for_items(merge.rows, merge.merged.out.size, merge.is_aligned(), team,
            [&](auto lane, int row) { merge.merge_row(lane, row); });
}

}  // namespace onepass::cpu
