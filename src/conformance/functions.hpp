// The caller's functions that the cases use. Each is written once, and compiled twice: here in
// float64 for the reference, and from its text by the back end.
#pragma once

#include <array>
#include <cmath>
#include <string_view>

#include "conformance/operands.hpp"

namespace onepass::conformance {

/// A function's tensor.
struct Lookup {
  const Tensor* tensor = nullptr;

  template <typename... Indices>
  double operator()(Indices... indices) const {
    return entry_of(*tensor, {indices...});
  }
};

/// All that a function can use.
struct Scope {
  int batch = 0;
  int head = 0;
  int query = 0;
  int key = 0;
  int position = 0;
  double score = 0;
  Lookup first;
  Lookup second;
};

struct Source {
  std::string_view text;
  double (*evaluate)(const Scope&) = nullptr;
};

// NOLINTBEGIN(cppcoreguidelines-macro-usage,bugprone-narrowing-conversions,readability-implicit-bool-conversion)
#define ONEPASS_SOURCE(...)                                                         \
  Source {                                                                          \
    #__VA_ARGS__, [](const Scope& scope) -> double {                                \
      using std::fabs;                                                              \
      const auto [batch, head, query, key, position, score, first, second] = scope; \
      __VA_ARGS__                                                                   \
    }                                                                               \
  }

/// The same for every sequence and head, which then share their tiles.
inline constexpr Source kStripes =
    ONEPASS_SOURCE(return key / 128 % 3 == query / 64 % 3 || (key < 128 && (query + key) % 5 < 2););
inline constexpr Source kWindowOfEachHead = ONEPASS_SOURCE(
    return first(batch, key) != 0 && key <= position && position - key < second(head););

// The comparisons rely on this: no score function's first or second derivative exceeds 1 in size.
inline constexpr Source kSquash = ONEPASS_SOURCE(return score / (1 + 0.25F * fabs(score)););
inline constexpr Source kSquashDerivative =
    ONEPASS_SOURCE(return 1 / ((1 + 0.25F * fabs(score)) * (1 + 0.25F * fabs(score))););
/// Its distances reach outside the table on both sides.
inline constexpr Source kRelativeBias =
    ONEPASS_SOURCE(return score * second(batch, head) + first(head, key - position + 40););
inline constexpr Source kRelativeBiasDerivative = ONEPASS_SOURCE(return second(batch, head););

#undef ONEPASS_SOURCE
// NOLINTEND(cppcoreguidelines-macro-usage,bugprone-narrowing-conversions,readability-implicit-bool-conversion)

/// Empty for an empty text.
inline Source source_of(std::string_view text) {
  for (const Source& source : {kStripes, kWindowOfEachHead, kSquash, kSquashDerivative,
                               kRelativeBias, kRelativeBiasDerivative}) {
    if (source.text == text) return source;
  }
  return {};
}

}  // namespace onepass::conformance
