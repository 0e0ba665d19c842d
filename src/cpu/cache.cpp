#include "cpu/cache.hpp"

#include <cmath>

#include "core/elements.hpp"

namespace onepass::cpu {
namespace {

/// Fewer values than this take less time than waking the threads.
constexpr Offset kValuesWorthSharing = 1 << 15;

/// The CPU's team for row_team.hpp.
template <bool kIsAligned>
struct OneLane {
  static constexpr bool kAligned = kIsAligned;

  static int rank() { return 0; }
  static int size() { return 1; }
  static unsigned greatest(unsigned value) { return value; }
  static void sync() {}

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

/// Calls `action(team, item)` for each of `items` items, which hold `values` values each.
template <typename Action>
void for_items(int items, Offset values, bool aligned, int threads, const Action& action) {
#pragma omp parallel for num_threads(threads) if (items * values > kValuesWorthSharing)
  for (int item = 0; item < items; ++item) {
    if (aligned) {
      action(OneLane<true>{}, item);
    } else {
      action(OneLane<false>{}, item);
    }
  }
}

}  // namespace

void write_cache(const CacheWrite& write, int threads) {
  for (const Transfer& transfer : write.transfers) {
    for_items(transfer.tokens, Offset{transfer.heads} * transfer.from.size, write.is_aligned(),
              threads, [&](auto team, int token) {
                write.write_token(team, transfer, token, /*first_head=*/0, /*head_step=*/1);
              });
  }
  if (write.new_lengths == nullptr) return;
  for (int sequence = 0; sequence < write.sequences; ++sequence) write.write_length(sequence);
}

void merge(const Merge& merge, int threads) {
  for_items(merge.rows, merge.merged.out.size, merge.is_aligned(), threads,
            [&](auto team, int row) { merge.merge_row(team, row); });
}

}  // namespace onepass::cpu
