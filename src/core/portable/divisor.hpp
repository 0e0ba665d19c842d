// Division by a number that is known before a kernel starts. A GPU has no integer divider.
#pragma once

namespace onepass {

/// An `int` that can be divided by with one multiplication and one shift.
class Divisor {
 public:
  // NOLINTNEXTLINE(misc-explicit-constructor): it stands in for an int.
  constexpr Divisor(int value = 0) : value_(value) {
    if (value <= 0) return;
    while ((1ULL << (shift_ - 31)) < static_cast<unsigned>(value)) ++shift_;
    multiplier_ = static_cast<unsigned>(((1ULL << shift_) + value - 1) / value);
  }

  // NOLINTNEXTLINE(misc-explicit-constructor)
  constexpr operator int() const { return value_; }

  /// `count / value`. Requires `count >= 0`.
  [[nodiscard]] constexpr int quotient(int count) const {
    return static_cast<int>(1ULL * static_cast<unsigned>(count) * multiplier_ >> shift_);
  }

  [[nodiscard]] constexpr int remainder(int count) const {
    return count - quotient(count) * value_;
  }

  /// The quotient, rounded up.
  [[nodiscard]] constexpr int pieces(int count) const { return quotient(count + value_ - 1); }

 private:
  int value_;
  unsigned multiplier_ = 0;
  int shift_ = 31;
};

}  // namespace onepass
