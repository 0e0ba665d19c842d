#include "framework.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

namespace onepass::python {
namespace {

using Description = nb::dlpack::dltensor;

constexpr nb::dlpack::dtype dlpack_dtype(nb::dlpack::dtype_code code, std::uint8_t bits) {
  return {.code = static_cast<std::uint8_t>(code), .bits = bits, .lanes = 1};
}

constexpr std::array<std::pair<nb::dlpack::dtype, DType>, 9> kDTypes{{
    {dlpack_dtype(nb::dlpack::dtype_code::Bfloat, 16), DType::kBFloat16},
    {dlpack_dtype(nb::dlpack::dtype_code::Float, 16), DType::kFloat16},
    {dlpack_dtype(nb::dlpack::dtype_code::Float, 32), DType::kFloat32},
    {dlpack_dtype(nb::dlpack::dtype_code::Int, 32), DType::kInt32},
    {dlpack_dtype(nb::dlpack::dtype_code::Int, 64), DType::kInt64},
    {dlpack_dtype(nb::dlpack::dtype_code::Float8_E4M3FN, 8), DType::kFloat8},
    {dlpack_dtype(nb::dlpack::dtype_code::Int, 8), DType::kInt8},
    {dlpack_dtype(nb::dlpack::dtype_code::UInt, 8), DType::kInt4Pair},
    {dlpack_dtype(nb::dlpack::dtype_code::Bool, 8), DType::kBool},
}};

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  return std::ranges::find(kDTypes, dtype, &decltype(kDTypes)::value_type::second)->first;
}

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
        "{} has type {}: values must be bfloat16, float16 or float32, caches may also be "
        "float8_e4m3fn, int8 or uint8, lengths must be int32 or int64, and masks bool",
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

/// PyTorch's `z.conj().imag` only marks its values as negated, and only the adapter can see that.
bool may_be_imaginary_part(const Description& description) {
  return description.dtype.code == static_cast<std::uint8_t>(nb::dlpack::dtype_code::Float) &&
         description.ndim > 0 && description.strides[description.ndim - 1] > 1;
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

bool Arrays::is_array(nb::handle value) const {
  auto* array_type = reinterpret_cast<PyTypeObject*>(framework_.array_type.ptr());
  return PyObject_TypeCheck(value.ptr(), array_type) != 0;
}

Tensor Arrays::view(const char* name, nb::handle array) {
  if (!is_array(array)) {
    wrong_type(name, "a " + framework_.array_name + ", as the first array is", array);
  }
  // A subclass may have no memory of its own, for which the table gives a wild address.
  if (framework_.exchange != nullptr && array.type().is(framework_.array_type)) {
    Description description;
    if (framework_.exchange->describe(array.ptr(), &description) != 0) {
      PyErr_Clear();  // The adapter's export gives a reason that names the argument.
    } else if (!may_be_imaginary_part(description)) {
      return tensor_of(name, array, description);
    }
  }
  return view_exported(name, array);
}

Tensor Arrays::view_exported(const char* name, nb::handle array) {
  using Export = std::pair<nb::ndarray<nb::ro>, std::optional<DType>>;
  const auto [exported, true_dtype] = nb::cast<Export>(framework_.export_array(name, array));
  exported_.push_back(exported);
  return tensor_of(
      name, array,
      {.data = const_cast<void*>(exported.data()),
       .device = {.device_type = exported.device_type(), .device_id = exported.device_id()},
       .ndim = static_cast<std::int32_t>(exported.ndim()),
       .dtype = true_dtype ? dlpack_dtype(*true_dtype) : exported.dtype(),
       .shape = const_cast<std::int64_t*>(exported.shape_ptr()),
       .strides = const_cast<std::int64_t*>(exported.stride_ptr())});
}

nb::object Arrays::empty(nb::handle like, std::span<const std::int64_t> shape,
                         const char* dtype) const {
  nb::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  return dtype == nullptr ? framework_.empty(like, extents)
                          : framework_.empty(like, extents, dtype);
}

Allocator Arrays::workspace_allocator(nb::handle like, Device device) {
  workspace_like_ = like;
  workspace_device_ = device;
  return {
      .allocate = [](void* self,
                     std::size_t bytes) { return static_cast<Arrays*>(self)->workspace(bytes); },
      .context = this};
}

std::byte* Arrays::workspace(std::size_t bytes) {
  auto extent = static_cast<std::int64_t>(bytes);
  // This allocator touches no Python object, so the call need not queue for the GIL again.
  if (framework_.exchange != nullptr && workspace_device_.kind == DeviceKind::kCuda) {
    Description prototype{
        .device = {.device_type = nb::device::cuda::value, .device_id = workspace_device_.index},
        .ndim = 1,
        .dtype = dlpack_dtype(DType::kInt8),
        .shape = &extent};
    // If this fails, so does `empty` below, with the framework's own exception.
    const auto ignore = [](void* /*context*/, const char* /*kind*/, const char* /*message*/) {};
    OwnedArray* array = nullptr;
    if (framework_.exchange->allocate(&prototype, &array, nullptr, ignore) == 0) {
      owned_workspace_.reset(array);
      const Description& made = array->description;
      return static_cast<std::byte*>(made.data) + made.byte_offset;
    }
  }
  const nb::gil_scoped_acquire held;
  workspace_array_ = empty(workspace_like_, std::array{extent}, "int8");
  return static_cast<std::byte*>(view("workspace", workspace_array_).data);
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
