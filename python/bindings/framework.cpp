#include "framework.hpp"

#include <nanobind/stl/pair.h>

#include <array>
#include <cstddef>
#include <utility>

namespace onepass::python {
namespace {

using Description = nb::dlpack::dltensor;

constexpr nb::dlpack::dtype dlpack_dtype(nb::dlpack::dtype_code code, std::uint8_t bits) {
  return {.code = static_cast<std::uint8_t>(code), .bits = bits, .lanes = 1};
}

constexpr nb::dlpack::dtype kBFloat16 = dlpack_dtype(nb::dlpack::dtype_code::Bfloat, 16);
constexpr std::array<std::pair<nb::dlpack::dtype, DType>, 5> kDTypes{{
    {kBFloat16, DType::kBFloat16},
    {dlpack_dtype(nb::dlpack::dtype_code::Float, 16), DType::kFloat16},
    {dlpack_dtype(nb::dlpack::dtype_code::Float, 32), DType::kFloat32},
    {dlpack_dtype(nb::dlpack::dtype_code::Int, 32), DType::kInt32},
    {dlpack_dtype(nb::dlpack::dtype_code::Int, 64), DType::kInt64},
}};

template <typename... Values>
[[noreturn]] void raise(PyObject* kind, const char* format, const Values&... values) {
  PyErr_SetObject(kind, nb::str(format).format(values...).ptr());
  throw nb::python_error();
}

DType dtype_of(const char* name, nb::handle array, const Description& description) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (description.dtype == theirs) return ours;
  }
  raise(PyExc_TypeError,
        "{} has type {}: values must be bfloat16, float16 or float32, and lengths int32 or int64",
        name, array.attr("dtype"));
}

Device device_of(const char* name, nb::handle array, const Description& description) {
  switch (description.device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return {};
    case nb::device::cuda::value:
      return {.kind = DeviceKind::kCuda, .index = description.device.device_id};
    default:
      raise(PyExc_NotImplementedError, "{} is on {}: onepass runs on CPUs and CUDA devices", name,
            array.attr("device"));
  }
}

Tensor tensor_of(const char* name, nb::handle array, const Description& description) {
  if (description.ndim > Tensor::kMaxRank) {
    raise(PyExc_ValueError, "{} has {} axes, and no argument has more than {}", name,
          description.ndim, Tensor::kMaxRank);
  }
  Tensor tensor{.data = static_cast<std::byte*>(description.data) + description.byte_offset,
                .dtype = dtype_of(name, array, description),
                .device = device_of(name, array, description),
                .rank = description.ndim};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = description.shape[axis];
    tensor.strides[axis] = description.strides[axis];
  }
  return tensor;
}

}  // namespace

const DLPackExchange* exchange_of(nb::handle array_type) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(array_type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return nullptr;
  const auto* table =
      static_cast<const DLPackExchange*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  return table->major_version == 1 && table->describe != nullptr ? table : nullptr;
}

void wrong_type(const char* name, const std::string& expected, nb::handle value) {
  raise(PyExc_TypeError, "{} must be {}, not {}", name, expected.c_str(), nb::inst_name(value));
}

Tensor Arrays::view(const char* name, nb::handle array) {
  auto* array_type = reinterpret_cast<PyTypeObject*>(framework_.array_type.ptr());
  if (PyObject_TypeCheck(array.ptr(), array_type) == 0) {
    wrong_type(name, "a " + framework_.array_name + ", as q is", array);
  }
  if (framework_.exchange != nullptr) {
    Description description;
    if (framework_.exchange->describe(array.ptr(), &description) == 0) {
      return tensor_of(name, array, description);
    }
    PyErr_Clear();  // The adapter's export gives a reason that names the argument.
  }
  return view_exported(name, array);
}

Tensor Arrays::view_exported(const char* name, nb::handle array) {
  const auto [exported, holds_bfloat16] =
      nb::cast<std::pair<nb::ndarray<nb::ro>, bool>>(framework_.export_array(name, array));
  exported_.push_back(exported);
  return tensor_of(
      name, array,
      {.data = const_cast<void*>(exported.data()),
       .device = {.device_type = exported.device_type(), .device_id = exported.device_id()},
       .ndim = static_cast<std::int32_t>(exported.ndim()),
       .dtype = holds_bfloat16 ? kBFloat16 : exported.dtype(),
       .shape = const_cast<std::int64_t*>(exported.shape_ptr()),
       .strides = const_cast<std::int64_t*>(exported.stride_ptr())});
}

std::optional<Tensor> Arrays::view_unless_none(const char* name, nb::handle array) {
  if (array.is_none()) return std::nullopt;
  return view(name, array);
}

nb::object Arrays::empty(nb::handle like, std::span<const std::int64_t> shape,
                         const char* dtype) const {
  nb::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  return dtype == nullptr ? framework_.empty(like, extents)
                          : framework_.empty(like, extents, dtype);
}

void* Arrays::current_stream(Device device) const {
  if (device.kind == DeviceKind::kCpu) return nullptr;
  if (framework_.exchange == nullptr) {
    return PyLong_AsVoidPtr(framework_.current_stream(device.index).ptr());
  }
  void* stream = nullptr;
  if (framework_.exchange->current_stream(nb::device::cuda::value, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace onepass::python
