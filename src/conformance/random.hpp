// Random numbers that are the same with every compiler and standard library.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

namespace onepass::conformance {

class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  /// SplitMix64.
  std::uint64_t bits() {
    std::uint64_t mixed = state_ += 0x9e3779b97f4a7c15U;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9U;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111ebU;
    return mixed ^ (mixed >> 31);
  }

  /// Both ends are included.
  int between(int low, int high) { return low + static_cast<int>(bits() % (high - low + 1)); }

  bool one_in(int odds) { return between(1, odds) == 1; }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (std::size_t rest = items.size(); rest > 1; --rest) {
      std::swap(items[rest - 1], items[bits() % rest]);
    }
  }

  /// Close to the standard normal: the sum of four uniform numbers.
  float normal() {
    const std::uint64_t four = bits();
    const auto sum = static_cast<int>((four & 0xffff) + (four >> 16 & 0xffff) +
                                      (four >> 32 & 0xffff) + (four >> 48));
    return static_cast<float>(sum - 2 * 0xffff) * (1.7320508F / 0x10000);
  }

 private:
  std::uint64_t state_;
};

}  // namespace onepass::conformance
