// Moves rows between the caller's tensors and dense words. The rest of the kernel never meets an
// element type or a stride.
#pragma once

#include <algorithm>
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

/// One row of a tensor, by its first three axes.
struct RowIndex {
  int entry;
  int token;
  int head;

  [[nodiscard]] bool exists() const { return entry >= 0; }
};

/// Stands for a row that is not read, and so may hold anything. It reads as zeros.
constexpr RowIndex kNoRow{.entry = -1};

/// The rows of q, k, v or out.
class Rows {
 public:
  /// How many rows early one is asked for. Those of a head lie too far apart for the processor to
  /// foresee them.
  static constexpr int kAhead = 8;

  Rows(const HeadsView& view, DType dtype, int dims, const HeadsView& scales = {})
      : view_(view), scales_(scales), dtype_(dtype), dims_(dims) {}

  /// Values in a row that has been read.
  [[nodiscard]] int width() const { return round_up(dims_, kLineValues); }

  /// Makes words of the rows, along their dims, and pads each with zeros. Meanwhile the first rows
  /// of `upcoming` start on their way into the cache.
  void read(std::span<const RowIndex> rows, Matrix to,
            std::span<const RowIndex> upcoming = {}) const {
    using enum DType;
    const Reading reading{rows, upcoming, to};
    if constexpr (kWordValues == 2) {
      read_as<kBFloat16>(reading);
    } else {
      read_any_of<kBFloat16, kFloat16, kFloat32, kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kIq4Nl, kFloat8,
                  kInt8, kInt4Pair>(reading);
    }
  }

  /// Whether the products of decoding can read the rows where they lie.
  [[nodiscard]] bool can_locate() const {
    return RowAddresses::step_of(dtype_) > 0 && dims_ >= kLanes && view_.dim_stride == 1;
  }

  /// `rows` are those of a block and of the next. It finds `keys` of each.
  void locate(const RowIndex* rows, Range keys, RowAddresses& to) const {
    alignas(64) static constexpr std::byte kZeros[kMaxHeadDim * sizeof(float)] = {};
    const HeadsView view = view_;
    const Offset bytes = bytes_of(dtype_);
    to.dtype = dtype_;
    to.dims = dims_;
    for (int key = keys.begin; key < keys.end; ++key) {
      for (const int i : {key, key + kDecodingKeys}) {
        to.rows[i] = rows[i].exists() ? address(view, rows[i], bytes) : kZeros;
      }
    }
  }

  /// Writes row `i` of `from` times `factors[i]`. The same numbers give the same bits, be they
  /// floats or doubles.
  template <typename Real>
  void write(std::span<const RowIndex> rows, const Real* from, Offset pitch,
             const float* factors) const {
    if (dtype_ == DType::kFloat32) return write_as<DType::kFloat32>(rows, from, pitch, factors);
    if (dtype_ == DType::kFloat16) return write_as<DType::kFloat16>(rows, from, pitch, factors);
    write_as<DType::kBFloat16>(rows, from, pitch, factors);
  }

 private:
  struct Reading {
    std::span<const RowIndex> rows;
    std::span<const RowIndex> upcoming;
    Matrix to;
  };

  static std::byte* address(const HeadsView& view, RowIndex row, Offset element_bytes) {
    const Offset elements =
        row.entry * view.batch_stride + row.token * view.token_stride + row.head * view.head_stride;
    return static_cast<std::byte*>(view.data) + elements * element_bytes;
  }

  template <DType... Types>
  void read_any_of(const Reading& reading) const {
    ((dtype_ == Types ? read_as<Types>(reading) : void()), ...);
  }

  /// From `element` of a row on, as many as one step takes.
  template <DType Type>
  [[gnu::always_inline]] static void make_words(const std::byte* row, Offset element, float scale,
                                                float* to) {
    const std::byte* from = row + element * bytes_of(Type);
    if constexpr (kWordValues == 2) {
      std::memcpy(reinterpret_cast<std::byte*>(to) + element * 2, from, sizeof(Floats));
    } else {
      widen<Type>(from, scale, to + element * values_in(Type));
    }
  }

  template <DType Type>
  [[gnu::noinline]] void read_as(const Reading& reading) const {
    constexpr Offset kBytes = bytes_of(Type);
    constexpr int kValues = values_in(Type);
    constexpr int kStep = kWordValues * widened_at_once(Type);
    constexpr bool kHasScales = Type == DType::kInt8 || Type == DType::kInt4Pair;
    // Copies, which the compiler knows that no store changes.
    const auto [rows, upcoming, matrix] = reading;
    const Rows tensor = *this;
    const int words = tensor.width() / kWordValues;
    const Offset elements = tensor.dims_ / kValues;
    const bool is_vectorised = tensor.view_.dim_stride == 1 && elements >= kStep;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (is_vectorised && i < upcoming.size() && upcoming[i].exists()) {
        prefetch_row(address(tensor.view_, upcoming[i], kBytes), elements * kBytes);
        if constexpr (kHasScales) prefetch(tensor.scale_of(upcoming[i]));
      }
      float* to = matrix[static_cast<Offset>(i)];
      if (!rows[i].exists()) {
        for (int word = 0; word < words; word += kLanes) store(to + word, Floats{});
        continue;
      }
      if (tensor.dims_ % kLineValues != 0) std::fill_n(to + words - kLineWords, kLineWords, 0.0F);
      const std::byte* row = address(tensor.view_, rows[i], kBytes);
      const float scale = kHasScales ? *tensor.scale_of(rows[i]) : 1;
      if (!is_vectorised) {
        read_each(row, scale, to);
        continue;
      }
      // The last step ends with the row, so it may overlap the one before.
      for (Offset element = 0; element < elements - kStep; element += kStep) {
        make_words<Type>(row, element, scale, to);
      }
      make_words<Type>(row, elements - kStep, scale, to);
    }
  }

  [[gnu::noinline]] void read_each(const std::byte* row, float scale, float* to) const {
    for (Offset dim = 0; dim < dims_; ++dim) {
      const float value = read_value(row, dtype_, dim, view_.dim_stride) * scale;
      const std::uint16_t half = narrow_bfloat16(value);
      constexpr Offset kBytes = sizeof(float) / kWordValues;
      std::memcpy(reinterpret_cast<std::byte*>(to) + dim * kBytes,
                  kWordValues == 2 ? static_cast<const void*>(&half) : &value, kBytes);
    }
  }

  [[nodiscard]] const float* scale_of(RowIndex row) const {
    return scales_.row<float>(row.entry, row.token, row.head);
  }

  [[gnu::always_inline]] static void prefetch_row(const void* first, Offset bytes) {
    const auto* start = static_cast<const std::byte*>(first);
    const auto into_line =
        static_cast<Offset>(reinterpret_cast<std::uintptr_t>(start) % kCacheLine);
    for (Offset byte = -into_line; byte < bytes; byte += kCacheLine) {
      prefetch(start + byte);
    }
  }

  template <typename Real>
  [[gnu::always_inline]] static Floats scaled(const Real* from, float factor) {
    float values[kLanes];
    for (int i = 0; i < kLanes; ++i) values[i] = static_cast<float>(from[i] * factor);
    return load(values);
  }

  template <DType Type, typename Real>
  void write_as(std::span<const RowIndex> rows, const Real* from, Offset pitch,
                const float* factors) const {
    constexpr Offset kBytes = bytes_of(Type);
    const HeadsView view = view_;  // A copy, which the compiler knows that no store changes.
    const Offset dims = dims_;
    const Offset last = dims - kLanes;
    for (std::size_t i = 0; i < rows.size(); ++i, from += pitch) {
      std::byte* row = address(view, rows[i], kBytes);
      const float factor = factors[i];
      if (view.dim_stride != 1 || last < 0) {
        for (Offset dim = 0; dim < dims; ++dim) {
          write_float(row, Type, dim * view.dim_stride, static_cast<float>(from[dim] * factor));
        }
        continue;
      }
      if (i + kAhead < rows.size()) {
        prefetch_row(address(view, rows[i + kAhead], kBytes), dims * kBytes);
      }
      for (Offset dim = 0; dim < last; dim += kLanes) {
        store_narrowed<Type>(row + dim * kBytes, scaled(from + dim, factor));
      }
      store_narrowed<Type>(row + last * kBytes, scaled(from + last, factor));
    }
  }

  HeadsView view_;
  HeadsView scales_;
  DType dtype_;
  int dims_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
