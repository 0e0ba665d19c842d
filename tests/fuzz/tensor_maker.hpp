// Makes the C API's tensors as a caller would, and now and then gets one wrong.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <list>
#include <vector>

#include "choices.hpp"
#include "onepass/dtype.hpp"
#include "onepass/onepass.h"

namespace onepass::fuzz {

using Shape = std::vector<std::int64_t>;
using Memory = std::list<std::vector<std::byte>>;

/// A number at the edge of some range.
inline std::int64_t edge(Choices& choices) {
  constexpr std::int64_t kHighest = std::numeric_limits<std::int64_t>::max();
  const int bits = choices.pick({0, 3, 6, 7, 8, 9, 10, 15, 16, 20, 24, 28, 29, 30, 31, 32, 40, 62});
  const std::int64_t near = (std::int64_t{1} << bits) + choices.pick({0, -1, 1});
  return choices.pick<std::int64_t>({near, near, near, near, near, -near, kHighest, -kHighest - 1});
}

/// No library can tell that a shape is larger than its memory. So each tensor has an allocation of
/// exactly the size that it claims, unless it is on a GPU, where validation must read nothing.
class TensorMaker {
 public:
  using Values = std::function<std::int64_t(std::int64_t index)>;

  /// A negative `gpu` is the CPU.
  TensorMaker(Choices& choices, int gpu) : choices_(choices), gpu_(gpu) {}

  [[nodiscard]] bool is_on_gpu() const { return gpu_ >= 0; }
  /// Whether every tensor has its memory, so that a call may read them.
  [[nodiscard]] bool is_usable() const { return is_usable_; }
  [[nodiscard]] const Memory& memory() const { return memory_; }

  /// Integers take `values`, by their place in memory. Other types take arbitrary bytes.
  onepass_tensor operator()(int dtype, const Shape& shape, const Values& values = {}) {
    onepass_tensor tensor{.dtype = dtype,
                          .device_kind = is_on_gpu() ? ONEPASS_CUDA : ONEPASS_CPU,
                          .device_index = std::max(gpu_, 0),
                          .rank = static_cast<int>(shape.size())};
    std::ranges::copy(shape, tensor.shape);
    const int fault = choices_.byte() - kSoundBytes;
    const int axis = fault < 0 ? 0 : choices_.below(kAxes);
    spoil_shape(tensor, fault, axis);
    std::uint64_t stride = 1;  // It may wrap, as a careless caller's does.
    for (int each = std::clamp(tensor.rank, 0, kAxes) - 1; each >= 0; --each) {
      tensor.strides[each] = static_cast<std::int64_t>(stride);
      stride *= tensor.shape[each];
    }
    if (fault == kStride) tensor.strides[axis] = choices_.pick<std::int64_t>({0, -1, 2, -70});
    if (fault == kWildStride) tensor.strides[axis] = edge(choices_);
    place(tensor, fault, values);
    return fault == kAbsent ? onepass_tensor{} : tensor;
  }

 private:
  enum Fault : int {
    kType,
    kRank,
    kSize,
    kWildSize,
    kDevice,
    kStride,
    kWildStride,
    kNull,
    kMisaligned,
    kShared,
    kWildValue,
    kAbsent,
    kFaults
  };
  static constexpr int kSoundBytes = 256 - kFaults;
  static constexpr int kAxes = 4;
  static constexpr double kMostBytes = 1 << 19;  ///< A plan must fit.
  static constexpr std::int64_t kMostValues = 2048;

  void spoil_shape(onepass_tensor& tensor, int fault, int axis) {
    if (fault == kType) tensor.dtype = choices_.below(ONEPASS_IQ4_NL + 4) - 1;
    if (fault == kRank) tensor.rank = choices_.below(kAxes + 3) - 1;
    if (fault == kSize) tensor.shape[axis] = choices_.below(40) - 1;
    if (fault == kWildSize) tensor.shape[axis] = edge(choices_);
    if (fault != kDevice) return;
    tensor.device_kind = choices_.pick({-1, int{ONEPASS_CPU}, int{ONEPASS_CUDA}, 7});
    // Tensors of a GPU have no memory, so they must not all pass for the CPU's.
    tensor.device_index = choices_.pick({-1, 1000});
  }

  void place(onepass_tensor& tensor, int fault, const Values& values) {
    const bool is_type = 0 <= tensor.dtype && tensor.dtype <= ONEPASS_IQ4_NL;
    const int element = is_type ? bytes_of(static_cast<DType>(tensor.dtype)) : 1;
    double before = 0;
    double bytes = element;
    bool is_empty = false;
    for (int axis = 0; axis < std::min(tensor.rank, kAxes); ++axis) {
      is_empty = is_empty || tensor.shape[axis] <= 0;
      const double reach = (static_cast<double>(tensor.shape[axis]) - 1) *
                           static_cast<double>(tensor.strides[axis]) * element;
      before += std::max(-reach, 0.0);
      bytes += std::abs(reach);
    }
    if (is_empty || is_on_gpu() || bytes > kMostBytes) {
      is_usable_ = is_usable_ && (is_empty || is_on_gpu());
      before = bytes = 0;
    }
    const int shift = fault == kMisaligned ? 1 : 0;
    const auto size = static_cast<std::size_t>(bytes) + shift;
    if (fault != kShared || memory_.empty() || memory_.back().size() < size) {
      std::vector<std::byte>& block = memory_.emplace_back(size);
      block.reserve(1);  // So that an empty tensor has an address too.
      fill(block, tensor.dtype, fault, values);
    }
    if (fault != kNull) tensor.data = memory_.back().data() + static_cast<int>(before) + shift;
  }

  void fill(std::vector<std::byte>& block, int dtype, int fault, const Values& values) {
    if (dtype != ONEPASS_INT32 && dtype != ONEPASS_INT64) {
      std::ranges::fill(block, static_cast<std::byte>(choices_.pick({0x3c, 0, 0xff, 0x7f, 1})));
      return;
    }
    const int element = bytes_of(static_cast<DType>(dtype));
    const int wild = fault == kWildValue ? choices_.below(8) : -1;
    // Filling all of a plan would be slow, and the CPU reads only its end.
    const std::int64_t count = std::ssize(block) / element;
    for (auto index = std::max<std::int64_t>(count - kMostValues, 0); index < count; ++index) {
      std::int64_t value = values ? values(index) : choices_.below(8) - 1;
      if (index == wild) value = edge(choices_);
      std::memcpy(&block[index * element], &value, element);  // Little-endian.
    }
  }

  Choices& choices_;
  int gpu_;
  Memory memory_;
  bool is_usable_ = true;
};

}  // namespace onepass::fuzz
