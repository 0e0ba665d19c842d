// Reads a fuzzer's bytes as a series of choices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <span>
#include <string>

namespace onepass::fuzz {

/// Once the bytes run out, every choice is the first, and no flag is set.
class Choices {
 public:
  explicit Choices(std::span<const std::uint8_t> bytes) : bytes_(bytes) {}

  int byte() { return next_ < bytes_.size() ? bytes_[next_++] : 0; }
  int below(int count) { return byte() % count; }
  bool one_in(int odds) { return below(odds) == odds - 1; }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }

  std::string text() {
    std::string letters(byte(), '\0');
    for (char& letter : letters) letter = static_cast<char>(byte());
    return letters;
  }

 private:
  std::span<const std::uint8_t> bytes_;
  std::size_t next_ = 0;
};

/// Ends the process, which is how a fuzzer learns of a fault.
inline void expect(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "A promise is broken: %s\n", promise);
  std::abort();
}

}  // namespace onepass::fuzz
