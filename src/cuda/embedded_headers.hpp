// Every header that a kernel may include. They travel inside the library.
#pragma once

#include <span>

namespace onepass::cuda {

struct EmbeddedHeader {
  const char* name;  ///< As a kernel includes it, such as "core/portable/range.hpp".
  const char* text;
};

std::span<const EmbeddedHeader> embedded_headers();

/// The SHA-256 of all their names and texts.
const char* embedded_headers_digest();

}  // namespace onepass::cuda
