// Bad input is refused with a message that names it, and nothing is written.
#pragma once

#include <gmock/gmock.h>

#include <vector>

#include "conformance/fixture.hpp"
#include "onepass/attention.hpp"

namespace onepass::conformance {

struct Mistake {
  const char* message;
  void (*make)(Problem&);
};

inline void expect_refused(const Case& description, const std::vector<Mistake>& mistakes) {
  for (const Mistake& mistake : mistakes) {
    SCOPED_TRACE(mistake.message);
    Fixture fixture(description);
    mistake.make(fixture.problem);
    const std::vector<Buffer> before = fixture.buffers;
    const auto refusal = testing::AllOf(
        testing::ThrowsMessage<Error>(testing::HasSubstr(mistake.message)),
        testing::Throws<Error>(testing::Property(&Error::code, ErrorCode::kInvalidArgument)));
    EXPECT_THAT([&] { attention(fixture.problem); }, refusal);
    EXPECT_THAT([&] { workspace_bytes(fixture.problem); }, refusal);
    EXPECT_TRUE(before == fixture.buffers);
  }
}

}  // namespace onepass::conformance
