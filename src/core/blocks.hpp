// The layouts of ggml's quantised blocks.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "core/portable/views.hpp"
#include "onepass/dtype.hpp"

namespace onepass {

/// The levels that the codes of iq4_nl stand for.
constexpr std::array<std::int8_t, 16> kNonlinearLevels{-127, -104, -83, -65, -49, -35, -22, -10,
                                                       1,    13,   25,  38,  53,  69,  89,  113};

/// A value is `scale * level(code) + minimum`. A block holds, in this order:
/// - the scale, and then the minimum if it has one, as float16;
/// - if its codes have five bits, a 32-bit word whose bit `i` is the top bit of code `i`;
/// - 32 bytes of codes, or 16 of which byte `i` has code `i` in its low half and `i + 16` above.
struct BlockFormat {
  DType dtype;

  [[nodiscard]] constexpr int bits() const {
    if (dtype == DType::kQ8_0) return 8;
    return dtype == DType::kQ5_0 || dtype == DType::kQ5_1 ? 5 : 4;
  }
  [[nodiscard]] constexpr bool has_minimum() const {
    return dtype == DType::kQ4_1 || dtype == DType::kQ5_1;
  }

  // In bytes from the block's start.
  static constexpr int kMinimumOffset = 2;
  [[nodiscard]] constexpr int top_bits_offset() const { return has_minimum() ? 4 : 2; }
  [[nodiscard]] constexpr int codes_offset() const {
    return top_bits_offset() + (bits() == 5 ? 4 : 0);
  }

  [[nodiscard]] constexpr int level(int code) const {
    if (dtype == DType::kQ8_0) return static_cast<std::int8_t>(code);
    if (dtype == DType::kIq4Nl) return kNonlinearLevels[code];
    return has_minimum() ? code : code - (1 << (bits() - 1));
  }

  [[nodiscard]] int code(const std::uint8_t* block, int index) const {
    const std::uint8_t* codes = block + codes_offset();
    if (bits() == 8) return codes[index];
    const int low = codes[index % 16] >> (index / 16 * 4) & 15;
    return bits() == 4 ? low : low | (block[top_bits_offset() + index / 8] >> index % 8 & 1) << 4;
  }

  [[nodiscard]] float value(const std::uint8_t* block, int index) const {
    std::array<std::uint16_t, 2> halves{};
    std::memcpy(halves.data(), block, top_bits_offset());
    return widen_float16(halves[0]) * static_cast<float>(level(code(block, index))) +
           widen_float16(halves[1]);
  }
};

}  // namespace onepass
