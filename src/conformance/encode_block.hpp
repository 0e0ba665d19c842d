// Makes the quantised blocks that cases read. Any codes near the values would do.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "core/blocks.hpp"
#include "core/elements.hpp"

namespace onepass::conformance {

inline int code_near(BlockFormat format, float level) {
  if (format.bits() == 8) return static_cast<int>(std::lround(level)) & 0xff;
  int code = 0;
  while (code + 1 < 1 << format.bits() && static_cast<float>(format.level(code)) < level) ++code;
  return code;
}

inline void encode_block(BlockFormat format, std::span<const float> values, std::byte* block) {
  const auto [least, greatest] = std::ranges::minmax(values);
  const float minimum = format.has_minimum() ? least : 0;
  // The value of greatest magnitude gets the lowest level, so about half of the scales are
  // negative.
  const float extreme = greatest > -least ? greatest : least;
  const float scale = format.has_minimum()
                          ? (greatest - least) / static_cast<float>((1 << format.bits()) - 1)
                          : extreme / static_cast<float>(format.level(code_near(format, -128)));
  std::fill_n(block, bytes_of(format.dtype), std::byte{});
  const std::array halves{narrow_float16(scale), narrow_float16(minimum)};
  std::memcpy(block, halves.data(), format.top_bits_offset());
  std::byte* codes = block + format.codes_offset();
  for (int i = 0; i < std::ssize(values); ++i) {
    const int code =
        code_near(format, scale == 0 ? 0 : std::min((values[i] - minimum) / scale, 127.0F));
    if (format.bits() == 8) {
      codes[i] = static_cast<std::byte>(code);
      continue;
    }
    codes[i % 16] |= static_cast<std::byte>((code & 15) << (i / 16 * 4));
    if (code > 15) block[format.top_bits_offset() + i / 8] |= static_cast<std::byte>(1 << i % 8);
  }
}

}  // namespace onepass::conformance
