// Raising an `Error` whose message names the value and the rule.
#pragma once

#include <sstream>
#include <string>

#include "onepass/error.hpp"

namespace onepass {

/// The parts, streamed one after another.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

/// Refuses the caller's input unless `rule` holds. The message is built only if it does not.
template <typename... Parts>
void require(bool rule, const Parts&... parts) {
  if (!rule) fail(ErrorCode::kInvalidArgument, parts...);
}

}  // namespace onepass
