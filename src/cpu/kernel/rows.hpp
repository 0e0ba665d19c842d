// Moves rows between the caller's tensors and dense words. The rest of the kernel never meets an
// element type or a stride.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "core/call.hpp"
#include "core/elements.hpp"
#include "core/portable/batch.hpp"
#include "core/portable/views.hpp"
#include "cpu/kernel/conversions.hpp"
#include "cpu/kernel/decode_products.hpp"
#include "cpu/kernel/words.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// Stands for a row that is not read, and so may hold anything. It reads as zeros.
constexpr Slot kNoSlot{.entry = -1};

/// The rows of q, k, v or out.
class Rows {
 public:
  Rows(const HeadsView& view, DType dtype, int dims, const HeadsView& scales = {})
      : view_(view), scales_(scales), dtype_(dtype), dims_(dims) {}

  /// Values in a row that has been read.
  [[nodiscard]] int width() const { return round_up(dims_, kLineValues); }

  /// Makes words of one head's rows, along their dims, and pads each with zeros. Meanwhile the
  /// first rows of `upcoming` start on their way into the cache.
  void read(std::span<const Slot> slots, int head, Matrix to,
            std::span<const Slot> upcoming = {}) const {
    using enum DType;
    const Reading reading{slots, upcoming, head, to};
    if constexpr (kWordValues == 2) {
      read_as<kBFloat16>(reading);
    } else {
      read_any_of<kBFloat16, kFloat16, kFloat32, kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kIq4Nl, kFloat8,
                  kInt8, kInt4Pair>(reading);
    }
  }

  /// Whether the products of decoding can read the rows where they lie.
  [[nodiscard]] bool can_locate() const {
    const int step = RowAddresses::step_of(dtype_);
    return step > 0 && dims_ % step == 0 && view_.dim_stride == 1;
  }

  void locate(std::span<const Slot> slots, int head, RowAddresses& to) const {
    alignas(64) static constexpr std::byte kZeros[kMaxHeadDim * sizeof(float)] = {};
    const Offset bytes = bytes_of(dtype_);
    const Offset entry_bytes = view_.batch_stride * bytes;
    const Offset token_bytes = view_.token_stride * bytes;
    const std::byte* first =
        static_cast<const std::byte*>(view_.data) + head * view_.head_stride * bytes;
    to.dtype = dtype_;
    for (std::size_t i = 0; i < std::size(to.rows); ++i) {
      const auto [entry, token] = slots[i];
      to.rows[i] =
          entry == kNoSlot.entry ? kZeros : first + entry * entry_bytes + token * token_bytes;
    }
  }

  template <typename Real>
  void write(Slot slot, int head, const Real* from, double factor) const {
    if (dtype_ == DType::kFloat32) return write_as<DType::kFloat32>(slot, head, from, factor);
    if (dtype_ == DType::kFloat16) return write_as<DType::kFloat16>(slot, head, from, factor);
    write_as<DType::kBFloat16>(slot, head, from, factor);
  }

 private:
  struct Reading {
    std::span<const Slot> slots;
    std::span<const Slot> upcoming;
    int head;
    Matrix to;
  };

  template <DType Type>
  [[nodiscard]] std::byte* address(Slot slot, int head) const {
    using Element = std::array<std::byte, bytes_of(Type)>;
    return view_.row<Element>(slot.entry, slot.token, head)->data();
  }

  template <DType... Types>
  void read_any_of(const Reading& reading) const {
    ((dtype_ == Types ? read_as<Types>(reading) : void()), ...);
  }

  template <DType Type>
  [[gnu::noinline]] void read_as(const Reading& reading) const {
    constexpr Offset kBytes = bytes_of(Type);
    constexpr int kValues = values_in(Type);
    constexpr int kStep = kWordValues * widened_at_once(Type);
    constexpr bool kHasScales = Type == DType::kInt8 || Type == DType::kInt4Pair;
    // Copies, which the compiler knows that no store changes.
    const auto [slots, upcoming, head, matrix] = reading;
    const Rows rows = *this;
    const int padded = rows.width();
    const Offset vectorised = rows.view_.dim_stride == 1 ? rows.dims_ / kValues / kStep * kStep : 0;
    for (std::size_t i = 0; i < slots.size(); ++i) {
      if (i < upcoming.size() && upcoming[i].entry != kNoSlot.entry) {
        prefetch_row(rows.address<Type>(upcoming[i], head), vectorised * kBytes);
        if constexpr (kHasScales) prefetch(rows.scale_of(upcoming[i], head));
      }
      float* to = matrix[static_cast<Offset>(i)];
      if (slots[i].entry == kNoSlot.entry) {
        std::fill_n(to, padded / kWordValues, 0.0F);
        continue;
      }
      const std::byte* row = rows.address<Type>(slots[i], head);
      const float scale = kHasScales ? *rows.scale_of(slots[i], head) : 1;
      for (Offset element = 0; element < vectorised; element += kStep) {
        if constexpr (kWordValues == 2) {
          store(to + element / 2, load(row + element * kBytes));
        } else {
          widen<Type>(row + element * kBytes, scale, to + element * kValues);
        }
      }
      if (vectorised * kValues < padded) read_rest(row, vectorised * kValues, scale, to);
    }
  }

  [[gnu::noinline]] void read_rest(const std::byte* row, Offset dim, float scale, float* to) const {
    for (; dim < width(); ++dim) {
      const float value = dim < dims_ ? read_value(row, dtype_, dim, view_.dim_stride) * scale : 0;
      const std::uint16_t half = narrow_bfloat16(value);
      constexpr Offset kBytes = sizeof(float) / kWordValues;
      std::memcpy(reinterpret_cast<std::byte*>(to) + dim * kBytes,
                  kWordValues == 2 ? static_cast<const void*>(&half) : &value, kBytes);
    }
  }

  [[nodiscard]] const float* scale_of(Slot slot, int head) const {
    return scales_.row<float>(slot.entry, slot.token, head);
  }

  [[gnu::always_inline]] static void prefetch_row(const void* first, Offset bytes) {
    const auto* start = static_cast<const std::byte*>(first);
    const auto into_line =
        static_cast<Offset>(reinterpret_cast<std::uintptr_t>(start) % kCacheLine);
    for (Offset byte = -into_line; byte < bytes; byte += kCacheLine) {
      prefetch(start + byte);
    }
  }

  template <DType Type, typename Real>
  void write_as(Slot slot, int head, const Real* from, double factor) const {
    std::byte* row = address<Type>(slot, head);
    const auto scale = static_cast<Real>(factor);
    const int vectorised = view_.dim_stride == 1 ? dims_ / kLanes * kLanes : 0;
    for (Offset dim = 0; dim < vectorised; dim += kLanes) {
      float values[kLanes];
      for (int i = 0; i < kLanes; ++i) values[i] = static_cast<float>(from[dim + i] * scale);
      store_narrowed<Type>(row + dim * bytes_of(Type), load(values));
    }
    for (int dim = vectorised; dim < dims_; ++dim) {
      write_float(row, Type, dim * view_.dim_stride, static_cast<float>(from[dim] * scale));
    }
  }

  HeadsView view_;
  HeadsView scales_;
  DType dtype_;
  int dims_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
