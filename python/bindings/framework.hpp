// Reading and allocating the arrays of a Python framework, through DLPack.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "onepass/attention.hpp"
#include "onepass/problem.hpp"

namespace onepass::python {

namespace nb = nanobind;

/// DLPack's `DLManagedTensorVersioned`.
struct OwnedArray {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* owner;
  void (*release)(OwnedArray* self);  ///< May be null.
  std::uint64_t flags;
  nb::dlpack::dltensor description;
};

/// The table behind an array type's `__dlpack_c_exchange_api__`, as DLPack 1.3 lays it out. It
/// describes an array several times faster than a capsule does.
struct DLPackExchange {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* previous_table;
  int (*allocate)(nb::dlpack::dltensor* prototype, OwnedArray** array, void* context,
                  void (*report)(void* context, const char* kind, const char* message));
  const void* export_owned;
  const void* import_owned;
  int (*describe)(void* array, nb::dlpack::dltensor* description);  ///< May be null.
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** stream);
};

/// All that differs between frameworks. `_native.pyi` says what each function must do.
struct Framework {
  std::string array_name;
  nb::type_object array_type;
  nb::callable export_array;
  nb::callable empty_like;
  nb::callable empty;
  nb::callable current_stream;
  const DLPackExchange* exchange = nullptr;
  bool heads_first = false;
  std::optional<int> vulkan_device;
};

/// The table of `array_type`, or null if it has none that we can read.
const DLPackExchange* exchange_of(nb::handle array_type);

/// Raises Python's `TypeError`: `name` must be `expected`, but is `value`.
[[noreturn]] void wrong_type(const char* name, const std::string& expected, nb::handle value);

/// The arrays of one call. Their views are valid while it and the arrays live.
class Arrays {
 public:
  explicit Arrays(const Framework& framework) : framework_(framework) {}

  /// `name` is the argument's, for errors.
  Tensor view(const char* name, nb::handle array);
  std::optional<Tensor> view_unless_none(const char* name, nb::handle array) {
    if (array.is_none()) return std::nullopt;
    return view(name, array);
  }

  [[nodiscard]] bool is_array(nb::handle value) const;

  /// A new contiguous array on the device of `like`, and of its type if `dtype` is null.
  [[nodiscard]] nb::object empty(nb::handle like, std::span<const std::int64_t> shape,
                                 const char* dtype = nullptr) const;

  [[nodiscard]] nb::object empty_like(nb::handle like) const { return framework_.empty_like(like); }

  /// Gives scratch memory on `device`, which holds `like`, and may be called without the GIL. The
  /// memory goes back to the framework's allocator with this object, and only later work of the
  /// same stream can get it from there.
  Allocator workspace_allocator(nb::handle like, Device device);

  /// The stream on which the framework is now queueing this device's work.
  [[nodiscard]] void* current_stream(Device device) const;

 private:
  struct Release {
    void operator()(OwnedArray* array) const {
      if (array->release != nullptr) array->release(array);
    }
  };

  Tensor view_exported(const char* name, nb::handle array);
  std::byte* workspace(std::size_t bytes);

  const Framework& framework_;
  std::vector<nb::ndarray<nb::ro>> exported_;
  nb::handle workspace_like_;
  Device workspace_device_;
  std::unique_ptr<OwnedArray, Release> owned_workspace_;
  nb::object workspace_array_;
};

}  // namespace onepass::python
