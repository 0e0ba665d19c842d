// Bad input is refused with a message that names it, and nothing is written.
#pragma once

#include <gmock/gmock.h>

#include <cstring>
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
    for (std::size_t i = 0; i < before.size(); ++i) {
      EXPECT_EQ(std::memcmp(before[i].bytes.data(), fixture.buffers[i].bytes.data(),
                            before[i].bytes.size()),
                0);
    }
  }
}

}  // namespace onepass::conformance
