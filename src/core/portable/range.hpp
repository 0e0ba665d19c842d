// Integer arithmetic on rows.
//
// The files of this folder are compiled for the host and, by NVRTC, for the GPU. NVRTC has no
// standard library, so they include only each other.
#pragma once

namespace onepass {

using Offset = long long;  ///< Counts elements or bytes of a tensor.

template <typename T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <typename T>
constexpr T ceil_div(T count, T step) {
  return (count + step - 1) / step;
}

template <typename T>
constexpr T round_up(T count, T step) {
  return ceil_div(count, step) * step;
}

/// The last of `count` indices whose `start_of` is at most `value`, or 0. Starts do not decrease.
template <typename StartOf>
constexpr int last_at_or_before(int value, int count, StartOf start_of) {
  int index = 0;
  while (count - index > 1) {
    const int middle = index + (count - index) / 2;
    (start_of(middle) <= value ? index : count) = middle;
  }
  return index;
}

/// The integers from `begin` up to, but not including, `end`.
struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] constexpr int size() const { return greater(end - begin, 0); }
  [[nodiscard]] constexpr bool contains(int index) const { return begin <= index && index < end; }
  [[nodiscard]] constexpr bool contains(Range other) const {
    return begin <= other.begin && other.end <= end;
  }
  [[nodiscard]] constexpr bool overlaps(Range other) const {
    return greater(begin, other.begin) < lesser(end, other.end);
  }

  /// Bit `i` says whether it contains `first + i`.
  [[nodiscard]] constexpr unsigned bits_from(int first) const {
    const auto below = [](int count) { return count >= 32 ? ~0U : (1U << greater(count, 0)) - 1; };
    return below(end - first) & ~below(begin - first);
  }
};

}  // namespace onepass
