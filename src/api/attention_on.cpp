// Runs a problem in host memory on a GPU, through copies.
#include <algorithm>
#include <cstring>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "api/dispatch.hpp"
#include "core/argument.hpp"
#include "core/call.hpp"
#include "core/problem_tensors.hpp"
#include "onepass/attention.hpp"

namespace onepass {
namespace {

/// The bytes that a tensor spans, counted from its first element.
std::pair<Offset, Offset> extent_of(const Tensor& tensor) {
  Offset low = 0;
  Offset high = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return {0, 0};
    const Offset reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? low : high) += reach;
  }
  return {low * bytes_of(tensor.dtype), high * bytes_of(tensor.dtype)};
}

Tensor dense_like(Tensor tensor) {
  for (Offset axis = tensor.rank - 1, elements = 1; axis >= 0; elements *= tensor.shape[axis--]) {
    tensor.strides[axis] = elements;
  }
  return tensor;
}

/// Takes dense elements to their places, and returns the next. What lies between is not ours.
// NOLINTNEXTLINE(misc-no-recursion): it is as deep as the tensor has axes.
const std::byte* scatter(const std::byte* from, std::byte* to, const Tensor& tensor, int axis = 0) {
  const bool is_run = axis == tensor.rank - 1 && tensor.strides[axis] == 1;
  if (is_run || axis == tensor.rank) {
    const Offset bytes = bytes_of(tensor.dtype) * (is_run ? tensor.shape[axis] : 1);
    std::memcpy(to, from, bytes);
    return from + bytes;
  }
  for (Offset index = 0; index < tensor.shape[axis]; ++index) {
    from =
        scatter(from, to + index * tensor.strides[axis] * bytes_of(tensor.dtype), tensor, axis + 1);
  }
  return from;
}

}  // namespace

void attention_on(Device device, const Problem& problem) {
  require(device.kind == DeviceKind::kVulkan && device.index >= 0, "device (", device,
          ") must be a Vulkan device");
  require(problem.q.device == Device{}, "q is on ", problem.q.device,
          ", but must be on the CPU to be copied");
  const Call checked = validate(problem);
  if (checked.empty()) return;
  const Backend& backend = backend_of(device.kind);
  Call elsewhere = checked;
  elsewhere.device = device;
  std::ignore = backend.workspace_bytes(elsewhere);  // It refuses before anything is copied.

  Problem moved = problem;
  std::vector<std::shared_ptr<std::byte>> memory;
  for (Tensor* tensor : tensors_of(moved)) {
    const bool is_output = tensor == &moved.out || (moved.lse && tensor == &*moved.lse);
    if (is_output) *tensor = dense_like(*tensor);
    const auto [low, high] = extent_of(*tensor);
    std::byte* copy = memory.emplace_back(backend.allocate(device.index, high - low)).get();
    if (!is_output)
      backend.copy(device.index, copy, static_cast<std::byte*>(tensor->data) + low, high - low,
                   Direction::kToDevice);
    tensor->data = copy - low;
    tensor->device = device;
  }
  const std::size_t bytes = workspace_bytes(moved);
  attention(moved, {.workspace = {memory.emplace_back(backend.allocate(device.index, bytes)).get(),
                                  bytes}});

  const auto bring_back = [&](const Tensor& from, const Tensor& to) {
    std::vector<std::byte> dense(extent_of(from).second);
    backend.copy(device.index, dense.data(), from.data, dense.size(), Direction::kToHost);
    scatter(dense.data(), static_cast<std::byte*>(to.data), to);
  };
  bring_back(moved.out, problem.out);
  if (moved.lse && problem.lse) bring_back(*moved.lse, *problem.lse);
}

}  // namespace onepass
