// The extension module `onepass._native`. Its types are in `_native.pyi`.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <exception>
#include <functional>
#include <new>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "attention.hpp"
#include "cache.hpp"
#include "framework.hpp"
#include "onepass/check.hpp"
#include "onepass/error.hpp"
#include "onepass/system.hpp"

namespace onepass::python {
namespace {

using nb::literals::operator""_a;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* kind = PyExc_RuntimeError;
    if (error.code() == ErrorCode::kInvalidArgument) kind = PyExc_ValueError;
    if (error.code() == ErrorCode::kUnsupported) kind = PyExc_NotImplementedError;
    PyErr_SetString(kind, error.what());
  }
}

void bind_framework(nb::module_& module) {
  nb::class_<Framework>(module, "Framework")
      .def(
          "__init__",
          [](Framework* self, std::string array_name, const nb::type_object& array_type,
             nb::callable export_array, nb::callable empty_like, nb::callable empty,
             nb::callable current_stream, bool use_exchange, bool heads_first,
             std::optional<int> vulkan_device) {
            new (self) Framework{.array_name = std::move(array_name),
                                 .array_type = array_type,
                                 .export_array = std::move(export_array),
                                 .empty_like = std::move(empty_like),
                                 .empty = std::move(empty),
                                 .current_stream = std::move(current_stream),
                                 .exchange = use_exchange ? exchange_of(array_type) : nullptr,
                                 .heads_first = heads_first,
                                 .vulkan_device = vulkan_device};
          },
          "array_name"_a, "array_type"_a, "export_array"_a, "empty_like"_a, "empty"_a,
          "current_stream"_a, "use_exchange"_a = true, "heads_first"_a = false,
          "vulkan_device"_a = nb::none());
}

void bind_backends(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8,
                            DType::kInt8, DType::kInt4Pair}) {
    dtypes.value(name_of(dtype), dtype);
  }
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_prop_ro("index", [](const DeviceInfo& info) { return info.device.index; })
      .def_ro("name", &DeviceInfo::name)
      .def_ro("architecture", &DeviceInfo::architecture)
      .def_ro("unavailable", &DeviceInfo::unavailable);
  nb::class_<BackendInfo>(module, "BackendInfo")
      .def_ro("name", &BackendInfo::name)
      .def_ro("unavailable", &BackendInfo::unavailable)
      .def_ro("devices", &BackendInfo::devices)
      .def_ro("dtypes", &BackendInfo::dtypes)
      .def_ro("details", &BackendInfo::details);
  module.def("version", &version);
  module.def("backends", &backends, WithoutGil());
  module.def(
      "add_library_folder", [](const nb::bytes& folder) { add_library_folder(folder.c_str()); },
      "folder"_a);
}

void bind_check(nb::module_& module) {
  nb::enum_<Verdict>(module, "Verdict")
      .value("passed", Verdict::kPassed)
      .value("failed", Verdict::kFailed)
      .value("skipped", Verdict::kSkipped);
  nb::class_<CheckResult>(module, "CheckResult")
      .def_ro("verdict", &CheckResult::verdict)
      .def_ro("detail", &CheckResult::detail);
  module.def("check_cases", &check_cases);
  module.def(
      "check",
      [](const std::string& name, const DeviceInfo& device) { return check(name, device.device); },
      "name"_a, "device"_a, WithoutGil());
}

void bind_warm(nb::module_& module) {
  nb::enum_<MaskKind>(module, "MaskKind")
      .value("none", MaskKind::kNone)
      .value("boolean", MaskKind::kBoolean)
      .value("blocks", MaskKind::kBlocks)
      .value("documents", MaskKind::kDocuments)
      .value("prefix_lm", MaskKind::kPrefixLm)
      .value("tree", MaskKind::kTree)
      .value("intervals", MaskKind::kIntervals);
  nb::class_<LayerKind>(module, "LayerKind")
      .def(nb::init<DType, int, int, bool, bool, std::optional<DType>, bool, bool, bool, bool, bool,
                    bool, MaskKind, std::optional<DType>, bool, bool, bool>(),
           "dtype"_a, "head_dim"_a, "value_dim"_a, "softcap"_a = false, "alibi"_a = false,
           nb::kw_only(), "cache_dtype"_a = nb::none(), "float8_queries"_a = false,
           "latent"_a = false, "paged"_a = false, "batch_invariant"_a = false, "quantize"_a = false,
           "backward"_a = false, "mask"_a = MaskKind::kNone, "bias_dtype"_a = nb::none(),
           "bias_is_aligned"_a = true, "bias_gradient"_a = false, "dropout"_a = false)
      .def_ro("dtype", &LayerKind::dtype)
      .def_ro("head_dim", &LayerKind::head_dim)
      .def_ro("value_dim", &LayerKind::value_dim)
      .def_ro("softcap", &LayerKind::softcap)
      .def_ro("alibi", &LayerKind::alibi)
      .def_ro("cache_dtype", &LayerKind::cache_dtype)
      .def_ro("float8_queries", &LayerKind::float8_queries)
      .def_ro("latent", &LayerKind::latent)
      .def_ro("paged", &LayerKind::paged)
      .def_ro("batch_invariant", &LayerKind::batch_invariant)
      .def_ro("mask", &LayerKind::mask)
      .def_ro("bias_dtype", &LayerKind::bias_dtype)
      .def_ro("bias_is_aligned", &LayerKind::bias_is_aligned)
      .def_ro("bias_gradient", &LayerKind::bias_gradient)
      .def_ro("dropout", &LayerKind::dropout)
      .def_ro("quantize", &LayerKind::quantize)
      .def_rw("backward", &LayerKind::backward);
  nb::class_<WarmedKernel>(module, "WarmedKernel")
      .def_ro("name", &WarmedKernel::name)
      .def_ro("was_cached", &WarmedKernel::was_cached)
      .def_ro("seconds", &WarmedKernel::seconds)
      .def_ro("compiler_log", &WarmedKernel::compiler_log)
      .def_ro("total", &WarmedKernel::total);
  module.def(
      "warm",
      [](const std::string& architecture, const std::vector<LayerKind>& layers,
         const std::function<void(const WarmedKernel&)>& on_kernel) {
        warm(architecture, layers, on_kernel);
      },
      "architecture"_a, "layers"_a, "on_kernel"_a = nb::none(), WithoutGil());
}

}  // namespace
}  // namespace onepass::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro chooses the parameter's type.
NB_MODULE(_native, module) {
  // An adapter's `Framework` and its module's functions refer to each other until the process ends.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(onepass::python::translate_error);
  onepass::python::bind_framework(module);
  onepass::python::bind_attention(module);
  onepass::python::bind_backends(module);
  onepass::python::bind_cache(module);
  onepass::python::bind_check(module);
  onepass::python::bind_warm(module);
}
