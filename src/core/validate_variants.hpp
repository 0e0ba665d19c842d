// The rules of mask patterns, the bias, dropout and the caller's functions.
#pragma once

#include <string_view>

#include "core/argument.hpp"
#include "core/call.hpp"

namespace onepass {

/// Fills in the variants of a call whose batch is known.
void add_variants(Call& call, const Problem& problem, const Inputs& input);

/// Whether a function's body has `word` in it. One that has not cannot depend on that variable.
inline bool mentions(const Function& function, std::string_view word) {
  return function.body.find(word) != std::string_view::npos;
}

}  // namespace onepass
