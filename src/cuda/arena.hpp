// Deals out the caller's workspace.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/portable/range.hpp"

namespace onepass::cuda {

/// It never touches the memory, so over null it only measures what a call needs.
class Arena {
 public:
  explicit Arena(const void* memory)
      : start_(round_up(std::bit_cast<std::uintptr_t>(memory), kAlignment)), end_(start_) {}

  template <typename T = std::byte>
  T* take(Offset count) {
    const std::uintptr_t size =
        round_up(static_cast<std::uintptr_t>(count) * sizeof(T), kAlignment);
    return std::bit_cast<T*>(std::exchange(end_, end_ + size));
  }

  /// Of a workspace that holds all that was taken, wherever it starts.
  [[nodiscard]] std::size_t bytes() const {
    return end_ == start_ ? 0 : end_ - start_ + kAlignment;
  }

 private:
  static constexpr std::uintptr_t kAlignment = 256;

  std::uintptr_t start_;
  std::uintptr_t end_;
};

}  // namespace onepass::cuda
