// The rules that apply to one tensor by itself, or beside one other.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <span>

#include "core/errors.hpp"
#include "core/portable/range.hpp"
#include "onepass/problem.hpp"

namespace onepass {

/// Prints as "(2, 128, 8, 64)".
struct ShapeText {
  std::span<const std::int64_t> sizes;

  friend std::ostream& operator<<(std::ostream& text, const ShapeText& shape) {
    text << '(';
    for (std::size_t axis = 0; axis < shape.sizes.size(); ++axis) {
      text << (axis == 0 ? "" : ", ") << shape.sizes[axis];
    }
    return text << ')';
  }
};

inline std::ostream& operator<<(std::ostream& text, Device device) {
  if (device.kind == DeviceKind::kCuda) return text << "cuda:" << device.index;
  if (device.kind == DeviceKind::kVulkan) return text << "vulkan:" << device.index;
  return device.index == 0 ? text << "cpu" : text << "cpu:" << device.index;
}

inline std::ostream& operator<<(std::ostream& text, DType dtype) { return text << name_of(dtype); }

/// A well-formed tensor of a `Problem`, and the name that errors call it by.
class Argument {
 public:
  /// `device` is that of the argument named `leader`.
  Argument(const char* name, const Tensor& tensor, Device device, const char* leader = "q")
      : name_(name), tensor_(tensor) {
    require(0 <= rank() && rank() <= Tensor::kMaxRank, name, " has ", rank(),
            " axes, but a tensor has at most 4");
    require(tensor.device == device, name, " is on ", tensor.device, " but ", leader, " is on ",
            device, ": all tensors must be on one device");
    for (int axis = -rank(); axis < 0; ++axis) {
      require(size(axis) >= 0, name, " has a negative size in its shape ", shape());
      require(-kMaxStride <= stride(axis) && stride(axis) <= kMaxStride, name, "'s stride (",
              stride(axis), ") must be at most 2^48 in size");
      empty_ = empty_ || size(axis) == 0;
    }
    if (empty_) return;
    require(tensor.data != nullptr, name, " has elements, but its data is null");
    const auto misalignment =
        reinterpret_cast<std::uintptr_t>(tensor.data) & (alignment_of(dtype()) - 1U);
    require(misalignment == 0, name, "'s address must be a multiple of ",
            is_block(dtype()) ? "a block's alignment (" : "its element size (",
            alignment_of(dtype()), " bytes)");
  }

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] void* data() const { return tensor_.data; }
  [[nodiscard]] DType dtype() const { return tensor_.dtype; }
  [[nodiscard]] int rank() const { return tensor_.rank; }
  [[nodiscard]] ShapeText shape() const { return {std::span(tensor_.shape).first(rank())}; }

  /// Axes count back from the last, which is -1. One that the tensor lacks has one entry.
  [[nodiscard]] std::int64_t size(int axis) const {
    return rank() + axis < 0 ? 1 : tensor_.shape[rank() + axis];
  }
  [[nodiscard]] Offset stride(int axis) const {
    return size(axis) == 1 ? 0 : tensor_.strides[rank() + axis];
  }

  void require_float() const {
    require(is_float(dtype()), name_, " must be float32, float16 or bfloat16, but is ", dtype());
  }

  void require_dtype(DType expected) const {
    require(dtype() == expected, name_, " must be ", expected, ", but is ", dtype());
  }

  void require_indices() const {
    require(dtype() == DType::kInt32 || dtype() == DType::kInt64, name_,
            " must be int32 or int64, but is ", dtype());
  }

  void require_index_vector() const {
    require_indices();
    require(rank() == 1, name_, " must have one axis, but has shape ", shape());
  }

  /// `meaning` says in words where the expected sizes come from.
  void require_shape(std::initializer_list<std::int64_t> expected, const char* meaning) const {
    const ShapeText actual = shape();
    require(std::ranges::equal(expected, actual.sizes), name_, " must have shape ",
            ShapeText{expected}, ", which is ", meaning, ", but has ", actual);
  }

  void require_no_broadcast() const {
    for (int axis = 0; axis < rank() && !empty_; ++axis) {
      require(tensor_.shape[axis] == 1 || tensor_.strides[axis] != 0, name_,
              " must not overlap itself, but its axis ", axis, " has stride 0");
    }
  }

  void require_apart_from(const Argument& other) const {
    require(empty_ || other.empty_ || data() != other.data(), name_, " must not share memory with ",
            other.name_);
  }

 private:
  /// No memory is so large, and strides in bytes then never overflow.
  static constexpr Offset kMaxStride = Offset{1} << 48;

  const char* name_;
  const Tensor& tensor_;
  bool empty_ = false;
};

// Counted from the end, the axes of dense, packed and paged tensors agree.
namespace axis {
constexpr int kEntries = -4;
constexpr int kTokens = -3;
constexpr int kHeads = -2;
constexpr int kDims = -1;
}  // namespace axis

/// The device that a call runs on, which is that of its argument `leader`.
inline Device device_of(const char* leader, const Tensor& tensor) {
  const Device device = tensor.device;
  const bool is_gpu = device.kind == DeviceKind::kCuda || device.kind == DeviceKind::kVulkan;
  require(device == Device{} || (is_gpu && device.index >= 0), leader,
          "'s device must be the CPU, with index 0, or a CUDA or Vulkan device");
  return device;
}

/// Makes the arguments that a call reads, and keeps them apart from those that it writes.
struct Inputs {
  static constexpr int kMaxOutputs = 6;

  Device device;
  const char* leader = "q";
  std::array<const Argument*, kMaxOutputs> outputs{};  ///< Null where there is none.

  [[nodiscard]] Argument operator()(const char* name, const Tensor& tensor) const {
    const Argument input(name, tensor, device, leader);
    for (const Argument* output : outputs) {
      if (output != nullptr) output->require_apart_from(input);
    }
    return input;
  }

  [[nodiscard]] bool are_readable() const { return device.kind == DeviceKind::kCpu; }
};

}  // namespace onepass
