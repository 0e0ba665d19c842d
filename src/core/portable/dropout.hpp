// Which probabilities dropout keeps. The generator is Philox2x32-10 (Salmon et al., "Parallel
// random numbers: as easy as 1, 2, 3"), whose numbers can be drawn in any order.
#pragma once

#include "core/portable/range.hpp"

namespace onepass {

struct DropoutRule {
  static constexpr int kChances = 1 << 16;

  const Offset* seed = nullptr;
  unsigned dropped_chances = 0;  ///< Out of `kChances`.
  float scale = 1;               ///< Of what is kept.

  constexpr explicit operator bool() const { return seed != nullptr; }
};

/// `Word` is `unsigned`, or a vector of them. `multiply(x, factor, high)` returns the product's low
/// word.
template <typename Word, typename Multiply>
constexpr void philox(Word& first, Word& second, unsigned key, Multiply multiply) {
  for (int round = 0; round < 10; ++round, key += 0x9e3779b9U) {
    Word high{};
    const Word low = multiply(first, 0xd256d193U, high);
    first = high ^ key ^ second;
    second = low;
  }
}

/// The choices for one head of one sequence. A draw decides a square of four scores: two queries by
/// two keys, each `kSpacing` apart. A GPU thread holds all four, whichever way its tile is turned.
class DropoutStream {
 public:
  static constexpr int kSpacing = 8;

  struct Square {
    unsigned of_query[2];  ///< The high half is the first key's.
  };

  DropoutStream() = default;

  /// `plane` is `sequence * heads + head`. Seeds are scattered, since callers may count them up.
  DropoutStream(const DropoutRule& rule, int plane)
      : salt_(static_cast<unsigned long long>(*rule.seed) * 0x9e3779b97f4a7c15ULL),
        key_(static_cast<unsigned>(salt_) + plane),
        least_kept_(rule.dropped_chances) {}

  [[nodiscard]] constexpr DropoutStream planes_later(int planes) const {
    DropoutStream later = *this;
    later.key_ += planes;
    return later;
  }

  /// `query` and `key` are the square's first, so neither has the bit `kSpacing`.
  template <typename Word, typename Multiply>
  constexpr void draw(Word& query, Word& key, Multiply multiply) const {
    query ^= static_cast<unsigned>(salt_ >> 32);
    key ^= static_cast<unsigned>(salt_);
    philox(query, key, key_, multiply);
  }

  [[nodiscard]] constexpr Square square(unsigned query, unsigned key) const {
    draw(query, key, [](unsigned x, unsigned factor, unsigned& high) {
      const unsigned long long product = 1ULL * x * factor;
      high = static_cast<unsigned>(product >> 32);
      return static_cast<unsigned>(product);
    });
    return {query, key};
  }

  /// `query` and `key` are 0 or 1.
  [[nodiscard]] constexpr bool keeps(const Square& square, int query, int key) const {
    const unsigned word = square.of_query[query];
    return (key == 0 ? word >> 16 : word & 0xffffU) >= least_kept_;
  }

  [[nodiscard]] constexpr bool keeps(int query, int key) const {
    return keeps(square(query & ~kSpacing, key & ~kSpacing), query / kSpacing % 2,
                 key / kSpacing % 2);
  }

 private:
  unsigned long long salt_ = 0;
  unsigned key_ = 0;
  unsigned least_kept_ = 0;
};

}  // namespace onepass
