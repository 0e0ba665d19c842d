#include "conformance/suite.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "conformance/case.hpp"
#include "conformance/compare.hpp"
#include "conformance/compare_gradients.hpp"
#include "conformance/fixture.hpp"
#include "core/backward_call.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using Snapshot = std::vector<Buffer>;

/// Says where two states of the same buffers first differ, or nothing if they do not.
std::string first_difference(const Snapshot& before, const Snapshot& after) {
  for (std::size_t i = 0; i < before.size(); ++i) {
    const std::vector<std::byte>& bytes = before[i].bytes;
    if (std::memcmp(bytes.data(), after[i].bytes.data(), bytes.size()) == 0) continue;
    const auto index =
        std::mismatch(bytes.begin(), bytes.end(), after[i].bytes.begin()).first - bytes.begin();
    return concat("byte ", index - static_cast<Offset>(Buffer::kGuardBytes), " of the ",
                  bytes.size() - 2 * Buffer::kGuardBytes, " that hold ", before[i].name, ". ");
  }
  return {};
}

/// One case on one device.
class Trial {
 public:
  Trial(const Case& description, const Backend& backend, Device device)
      : case_(description), backend_(backend), device_(device), fixture_(description) {
    for (const Buffer& buffer : fixture_.buffers) mirror(buffer);
    on_device_ = fixture_.problem;
    for (Tensor* tensor : Fixture::tensors_of(on_device_)) relocate(*tensor);
    backward_ = fixture_.backward;
    if (!backward_) return;
    for (Tensor* tensor : Fixture::tensors_of(*backward_)) relocate(*tensor);
  }

  /// Empty if the case passes.
  std::string faults() {
    upload();  // Validation reads lengths that are on the CPU.
    if (case_.bad_lengths && device_.kind == DeviceKind::kCpu) return faults_in_refusal();
    add_workspace(workspace_bytes());
    const Snapshot inputs = fixture_.buffers;

    std::string faults;
    execute();
    // Lengths on a GPU cannot be refused. Then out is unspecified, but nothing else may change.
    if (!case_.bad_lengths) {
      Strictness strictness{.exact = case_.exact};
      if (device_.kind == DeviceKind::kCuda) strictness.tanh_error = 0x1p-11;  // tanh.approx
      faults = fixture_.backward ? compare_gradients(*fixture_.backward, strictness)
                                 : compare(fixture_.problem, strictness);
      const Snapshot first_run = fixture_.buffers;
      fixture_.poison_outputs();
      execute();
      faults += labelled("A second run differs at ", first_difference(first_run, fixture_.buffers));
    }
    fixture_.poison_outputs();
    return faults + labelled("A stray write changed ", first_difference(inputs, fixture_.buffers));
  }

 private:
  static std::string labelled(const char* label, const std::string& fault) {
    return fault.empty() ? fault : label + fault;
  }

  std::string faults_in_refusal() {
    const Snapshot inputs = fixture_.buffers;
    try {
      launch();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInvalidArgument) throw;
      download();
      return labelled("A refused call changed ", first_difference(inputs, fixture_.buffers));
    }
    return "The bad lengths were not refused.";
  }

  std::byte* mirror(const Buffer& buffer) {
    return mirrors_.emplace_back(backend_.allocate(device_.index, buffer.bytes.size())).get();
  }

  void relocate(Tensor& tensor) const {
    const auto* address = static_cast<const std::byte*>(tensor.data);
    for (std::size_t i = 0; i < mirrors_.size(); ++i) {
      const std::vector<std::byte>& bytes = fixture_.buffers[i].bytes;
      if (std::less{}(address, bytes.data()) || std::less{}(&bytes.back(), address)) continue;
      tensor.data = mirrors_[i].get() + (address - bytes.data());
    }
    tensor.device = device_;
  }

  /// It is the last buffer.
  void add_workspace(std::size_t bytes) {
    workspace_ = {
        mirror(fixture_.buffers.emplace_back("the workspace", bytes)) + Buffer::kGuardBytes, bytes};
  }

  [[nodiscard]] std::size_t workspace_bytes() const {
    if (backward_) {
      const BackwardCall call = validate(*backward_);
      return call.empty() ? 0 : backend_.backward_workspace_bytes(call);
    }
    const Call call = validate(on_device_);
    return call.empty() ? 0 : backend_.workspace_bytes(call);
  }

  void launch() const {
    if (backward_) {
      const BackwardCall call = validate(*backward_);
      if (!call.empty()) backend_.backward(call, {.workspace = workspace_});
      return;
    }
    const Call call = validate(on_device_);
    if (!call.empty()) backend_.forward(call, {.workspace = workspace_});
  }

  void execute() {
    upload();
    launch();
    download();
    // What a call leaves in its workspace is its own business.
    std::fill_n(fixture_.buffers.back().bytes.begin() + Buffer::kGuardBytes, workspace_.size(),
                kPoison);
  }

  void upload() const {
    for (std::size_t i = 0; i < mirrors_.size(); ++i) {
      const std::vector<std::byte>& bytes = fixture_.buffers[i].bytes;
      backend_.copy(device_.index, mirrors_[i].get(), bytes.data(), bytes.size());
    }
  }

  void download() {
    for (std::size_t i = 0; i < mirrors_.size(); ++i) {
      std::vector<std::byte>& bytes = fixture_.buffers[i].bytes;
      backend_.copy(device_.index, bytes.data(), mirrors_[i].get(), bytes.size());
    }
  }

  const Case& case_;
  const Backend& backend_;
  Device device_;
  Fixture fixture_;
  std::vector<std::shared_ptr<std::byte>> mirrors_;  ///< The device's copy of each buffer.
  Problem on_device_;
  std::optional<BackwardProblem> backward_;  ///< On the device too.
  std::span<std::byte> workspace_;
};

Cases collect_cases() {
  Cases cases;
  add_shape_cases(cases);
  add_feature_cases(cases);
  add_extreme_cases(cases);
  add_random_cases(cases);
  add_backward_cases(cases);
  return cases;
}

}  // namespace

void Cases::add(const std::string& name, DType dtype, Case description) {
  description.name = name + "/" + name_of(dtype);
  description.dtype = dtype;
  cases_.push_back(std::move(description));
}

void Cases::add(const std::string& name, Types types, const Case& description) {
  add(name, DType::kBFloat16, description);
  if (types == Types::kAll) add(name, DType::kFloat16, description);
  if (types != Types::kBFloat16) add(name, DType::kFloat32, description);
}

const std::vector<Case>& all_cases() {
  static const Cases cases = collect_cases();
  return cases.all();
}

std::vector<std::string> case_names() {
  std::vector<std::string> names;
  for (const Case& description : all_cases()) names.push_back(description.name);
  return names;
}

CheckResult run(const std::string& name, const Backend& backend, Device device) {
  const std::vector<Case>& cases = all_cases();
  const auto found = std::ranges::find(cases, name, &Case::name);
  require(found != cases.end(), "there is no conformance case named \"", name, "\"");
  try {
    std::string faults = Trial(*found, backend, device).faults();
    return {faults.empty() ? Verdict::kPassed : Verdict::kFailed, std::move(faults)};
  } catch (const Error& error) {
    return {error.code() == ErrorCode::kUnsupported ? Verdict::kSkipped : Verdict::kFailed,
            error.what()};
  }
}

}  // namespace onepass::conformance
