// Arguments that are not arrays. One of the wrong type gets an error that names it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "framework.hpp"

namespace onepass::python {

inline bool flag(const char* name, nb::handle value) {
  bool result = false;
  if (nb::try_cast(value, result)) return result;
  // Anything else that equals True or False, such as 1 or a NumPy bool.
  if (value.equal(nb::bool_(true))) return true;
  if (value.equal(nb::bool_(false))) return false;
  wrong_type(name, "True or False", value);
}

inline std::int64_t integer(const char* name, nb::handle value,
                            const char* expected = "an integer") {
  if (PyIndex_Check(value.ptr()) == 0) wrong_type(name, expected, value);
  const Py_ssize_t clipped = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (clipped == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return clipped;
}

inline std::int64_t integer_or(std::int64_t absent, const char* name, nb::handle value) {
  return value.is_none() ? absent : integer(name, value, "an integer or None");
}

/// Whether PyTorch or Paddle would expect a gradient for it.
inline bool is_trainable(nb::handle value) {
  return nb::getattr(value, "requires_grad", nb::none()).is(Py_True) ||
         nb::getattr(value, "stop_gradient", nb::none()).is(Py_False);
}

inline std::optional<float> number(const char* name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  if (PyFloat_Check(value.ptr()) == 0 && PyLong_Check(value.ptr()) == 0 && is_trainable(value)) {
    wrong_type(name, "a constant, since it gets no gradient", value);
  }
  double result = 0;
  if (!nb::try_cast(value, result)) wrong_type(name, "a number or None", value);
  return static_cast<float>(result);
}

template <std::size_t kCount>
std::array<nb::handle, kCount> unpack(const nb::tuple& tuple) {
  if (tuple.size() != kCount) throw nb::type_error("a tuple of arguments has the wrong length");
  std::array<nb::handle, kCount> items;
  for (std::size_t index = 0; index < kCount; ++index) {
    items[index] = PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(index));
  }
  return items;
}

}  // namespace onepass::python
