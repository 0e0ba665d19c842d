// What the C API's functions share: tensors and executions come in, and status codes go out.
#pragma once

#include <array>
#include <cstdio>
#include <exception>
#include <optional>

#include "core/errors.hpp"
#include "onepass/attention.hpp"
#include "onepass/onepass.h"

namespace onepass {

/// Of a fixed size, so that reporting a lack of memory needs none.
inline thread_local std::array<char, 4096> last_error{};

inline Tensor tensor_from(const onepass_tensor& tensor) {
  return {.data = tensor.data,
          .dtype = static_cast<DType>(tensor.dtype),
          .device = {static_cast<DeviceKind>(tensor.device_kind), tensor.device_index},
          .rank = tensor.rank,
          .shape = std::to_array(tensor.shape),
          .strides = std::to_array(tensor.strides)};
}

inline std::optional<Tensor> optional_from(const onepass_tensor& tensor) {
  if (tensor.data == nullptr && tensor.rank == 0) return std::nullopt;
  return tensor_from(tensor);
}

inline Execution execution_from(const onepass_execution* execution) {
  if (execution == nullptr) return {};
  require(execution->workspace != nullptr || execution->workspace_bytes == 0,
          "workspace is NULL, but workspace_bytes is not 0");
  return {.stream = execution->stream,
          .workspace = {static_cast<std::byte*>(execution->workspace), execution->workspace_bytes},
          .threads = execution->threads,
          .sm_margin = execution->sm_margin};
}

template <typename Action>
onepass_status status_of(const Action& action) noexcept {
  try {
    action();
    return ONEPASS_OK;
  } catch (const std::exception& exception) {
    std::snprintf(last_error.data(), last_error.size(), "%s", exception.what());
    const auto* error = dynamic_cast<const Error*>(&exception);
    return error != nullptr ? static_cast<onepass_status>(error->code()) : ONEPASS_INTERNAL;
  }
}

}  // namespace onepass
