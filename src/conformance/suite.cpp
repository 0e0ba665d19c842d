#include "conformance/suite.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <functional>
#include <list>
#include <memory>
#include <new>
#include <string_view>
#include <utility>

#include "conformance/case.hpp"
#include "conformance/compare.hpp"
#include "conformance/compare_gradients.hpp"
#include "conformance/fixture.hpp"
#include "conformance/operands.hpp"
#include "core/backward_call.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"
#include "core/portable/prefix_plan.hpp"

namespace onepass::conformance {
namespace {

using Launches = std::vector<std::function<void()>>;
using Snapshot = std::vector<Buffer>;

/// Says where two states of the same buffers first differ, or nothing if they do not.
std::string first_difference(const Snapshot& before, const Snapshot& after) {
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (before[i] == after[i]) continue;
    const std::vector<std::byte>& bytes = before[i].bytes;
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
  }

  /// Empty if the case passes.
  std::string faults() {
    if (case_.variant.needs_cpu && device_.kind == DeviceKind::kCuda) {
      fail(ErrorCode::kUnsupported, "on CUDA, a hidden key's v must be finite");
    }
    upload();  // Validation reads lengths that are on the CPU.
    if (case_.has_bad_indices() && device_.kind == DeviceKind::kCpu) return faults_in_refusal();
    const Launches whole = whole_case();
    std::vector<Launches> retellings;
    retellings.reserve(fixture_.retellings.size());
    for (const auto& each : fixture_.retellings) retellings.push_back(calls_for(each.pieces));
    const Launches prepared = fixture_.tiles ? whole_case(fixture_.tiles) : Launches{};
    add_workspace();
    std::string faults = fixture_.planning ? faults_in_planning(*fixture_.planning) : "";
    if (fixture_.tiles) faults += faults_in_preparing(*fixture_.tiles);
    const Snapshot inputs = fixture_.buffers;

    execute(whole);
    // Indices on a GPU cannot be refused, nor can a wrong plan or wrong tiles. Then out is
    // unspecified, but nothing else may change.
    if (!case_.has_bad_indices() && !case_.variant.garbage_tiles &&
        case_.plan != Planning::kStale && case_.plan != Planning::kGarbage) {
      Strictness strictness{.exact = case_.exact, .operand_dtype = operand_dtype_};
      if (device_.kind == DeviceKind::kCuda) {
        strictness.tanh_error = 0x1p-11;  // tanh.approx
        strictness.multiplies_in_eight_bits = true;
      }
      faults += fixture_.backward ? compare_gradients(*fixture_.backward, strictness)
                                  : compare(fixture_.problem, strictness);
      const Snapshot first_run = fixture_.buffers;
      const auto repeat = [&](const std::string& name, const Launches& calls) {
        fixture_.poison_outputs();
        execute(calls);
        faults += labelled(name + " differs at ", first_difference(first_run, fixture_.buffers));
      };
      repeat("A second run", whole);
      if (fixture_.tiles) repeat("A run with prepared tiles", prepared);
      for (std::size_t i = 0; i < retellings.size(); ++i) {
        repeat(fixture_.retellings[i].name, retellings[i]);
      }
    }
    fixture_.poison_outputs();
    return faults + labelled("A stray write changed ", first_difference(inputs, fixture_.buffers));
  }

 private:
  static std::string labelled(const std::string& label, const std::string& fault) {
    return fault.empty() ? fault : label + fault;
  }

  std::string faults_in_refusal() {
    const Snapshot inputs = fixture_.buffers;
    try {
      whole_case();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInvalidArgument) throw;
      download();
      return labelled("A refused call changed ", first_difference(inputs, fixture_.buffers));
    }
    return "The bad indices were not refused.";
  }

  /// `fill` writes `words`, which have a buffer of their own, and must change nothing else.
  std::string strays_beside(const Tensor& words, const std::function<void()>& fill) {
    Snapshot expected = fixture_.buffers;
    upload();
    fill();
    download();
    std::memcpy(&expected[buffer_of(words)].bytes[Buffer::kGuardBytes], words.data,
                words.shape[0] * sizeof(int));
    return first_difference(expected, fixture_.buffers);
  }

  /// They are made for a layer that has no window, unless pages before it may have been freed.
  std::string faults_in_preparing(const Tensor& tiles) {
    Problem layer = fixture_.problem;
    layer.mask.tiles = tiles;
    if (!layer.cache.page_table) layer.mask.window_left = layer.mask.window_right = -1;
    const Call call = validate(on_device(layer));
    const auto make = [&] { backend_.make_mask_tiles(call, {}); };
    return call.empty() ? "" : labelled("Making tiles changed ", strays_beside(tiles, make));
  }

  std::string faults_in_planning(const Problem& planning) {
    const Call call = validate(on_device(planning));
    if (call.empty()) return {};
    const Tensor words = planning.plan.value_or(Tensor{});
    std::string faults =
        labelled("Planning changed ", strays_beside(words, [&] { backend_.make_plan(call, {}); }));
    const bool finds_groups = device_.kind != DeviceKind::kVulkan;
    if (case_.plan == Planning::kStale || case_.bad_lengths || !finds_groups) return faults;

    const int batch = call.batch.size;
    const PrefixPlan plan(static_cast<const int*>(words.data) + kScheduleWords, batch);
    int sharers = 0;
    for (int i = 0; plan.has_groups() && i < batch; ++i) sharers += plan.group_of(i) >= 0 ? 1 : 0;
    if (sharers == case_.sharers) return faults;
    return concat(faults, "The plan groups ", sharers, " sequences, not ", case_.sharers, ". ");
  }

  std::byte* mirror(const Buffer& buffer) {
    const std::shared_ptr<std::byte> memory =
        backend_.allocate(device_.index, buffer.skipped_bytes + buffer.bytes.size());
    return mirrors_.emplace_back(memory, memory.get() + buffer.skipped_bytes).get();
  }

  /// By its last element, since a far tensor starts outside its buffer.
  [[nodiscard]] std::size_t buffer_of(const Tensor& tensor) const {
    Index last = 0;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      last += greater<Index>(tensor.shape[axis] - 1, 0) * tensor.strides[axis];
    }
    const std::byte* address = address_of(tensor, last);
    const auto holds = [&](const Buffer& buffer) {
      return !std::less{}(address, buffer.bytes.data()) &&
             std::less{}(address, &buffer.bytes.back());
    };
    return std::ranges::find_if(fixture_.buffers, holds) - fixture_.buffers.begin();
  }

  void move_to_device(Tensor& tensor) const {
    const std::size_t index = buffer_of(tensor);
    tensor.data =
        mirrors_[index].get() + (address_of(tensor, 0) - fixture_.buffers[index].bytes.data());
    tensor.device = device_;
  }

  Problem& on_device(const Problem& problem) {
    Problem& moved = kept({.forward = problem}).forward;
    for (Tensor* tensor : Fixture::tensors_of(moved)) move_to_device(*tensor);
    return moved;
  }

  BackwardProblem& on_device(const BackwardProblem& problem) {
    BackwardProblem& moved = kept(problem);
    for (Tensor* tensor : Fixture::tensors_of(moved)) move_to_device(*tensor);
    return moved;
  }

  /// A lasting copy, whose functions' tensors are on the device.
  BackwardProblem& kept(const BackwardProblem& problem) {
    BackwardProblem& copy = moved_problems_.emplace_back(problem);
    for (Function* function : {&copy.forward.mask.function, &copy.forward.score_function}) {
      auto& tensors =
          moved_tensors_.emplace_back(function->tensors.begin(), function->tensors.end());
      for (NamedTensor& named : tensors) move_to_device(named.tensor);
      function->tensors = tensors;
    }
    return copy;
  }

  /// Also notes the workspace that they need.
  Launches calls_for(const std::vector<Problem>& problems) {
    Launches calls;
    for (const Problem& problem : problems) {
      const Call call = validate(on_device(problem));
      if (call.empty()) continue;
      workspace_bytes_ = std::max(workspace_bytes_, backend_.workspace_bytes(call));
      operand_dtype_ = backend_.operand_dtype(call);
      calls.emplace_back([this, call] { backend_.forward(call, {.workspace = workspace_}); });
    }
    return calls;
  }

  Launches whole_case(const std::optional<Tensor>& tiles = {}) {
    BackwardProblem problem =
        fixture_.backward.value_or(BackwardProblem{.forward = fixture_.problem});
    if (tiles) problem.forward.mask.tiles = tiles;
    if (!fixture_.backward) return calls_for({problem.forward});
    const BackwardCall call = validate(on_device(problem));
    if (call.empty()) return {};
    workspace_bytes_ = std::max(workspace_bytes_, backend_.backward_workspace_bytes(call));
    return {[this, call] { backend_.backward(call, {.workspace = workspace_}); }};
  }

  /// It is the last buffer.
  void add_workspace() {
    const Buffer& buffer = fixture_.buffers.emplace_back("the workspace", workspace_bytes_);
    workspace_ = {mirror(buffer) + Buffer::kGuardBytes, workspace_bytes_};
  }

  void execute(const Launches& calls) {
    upload();
    for (const auto& launch : calls) launch();
    download();
    // What a call leaves in its workspace is its own business.
    std::fill_n(fixture_.buffers.back().bytes.begin() + Buffer::kGuardBytes, workspace_.size(),
                kPoison);
  }

  void upload() const {
    for (std::size_t i = 0; i < mirrors_.size(); ++i) {
      const std::vector<std::byte>& bytes = fixture_.buffers[i].bytes;
      backend_.copy(device_.index, mirrors_[i].get(), bytes.data(), bytes.size(),
                    Direction::kToDevice);
    }
  }

  void download() {
    for (std::size_t i = 0; i < mirrors_.size(); ++i) {
      std::vector<std::byte>& bytes = fixture_.buffers[i].bytes;
      backend_.copy(device_.index, bytes.data(), mirrors_[i].get(), bytes.size(),
                    Direction::kToHost);
    }
  }

  const Case& case_;
  const Backend& backend_;
  Device device_;
  Fixture fixture_;
  std::vector<std::shared_ptr<std::byte>> mirrors_;  ///< The device's copy of each buffer.
  // Calls point into these.
  std::list<BackwardProblem> moved_problems_;
  std::list<std::vector<NamedTensor>> moved_tensors_;
  std::size_t workspace_bytes_ = 0;
  std::span<std::byte> workspace_;
  std::optional<DType> operand_dtype_;
};

Cases collect_cases() {
  Cases cases;
  add_shape_cases(cases);
  add_feature_cases(cases);
  add_extreme_cases(cases);
  add_random_cases(cases);
  add_cache_cases(cases);
  add_serving_cases(cases);
  add_plan_cases(cases);
  add_block_cases(cases);
  add_backward_cases(cases);
  add_variant_cases(cases);
  add_eight_bit_cases(cases);
  return cases;
}

/// Of a name such as "random/1234".
std::optional<std::uint64_t> seed_in(const std::string& name) {
  constexpr std::string_view kPrefix = "random/";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  std::uint64_t seed = 0;
  const char* last = name.data() + name.size();
  const auto [end, error] = std::from_chars(name.data() + kPrefix.size(), last, seed);
  return error == std::errc{} && end == last ? std::optional(seed) : std::nullopt;
}

}  // namespace

void Cases::add(const std::string& name, DType dtype, Case description) {
  description.name = name + "/" + name_of(dtype);
  description.dtype = dtype;
  if (name.starts_with("serving/") && description.plan == Planning::kNone &&
      description.cache.prefixes.empty()) {
    description.plan = Planning::kOptional;
  }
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
  if (const auto seed = seed_in(name)) return run(random_problem(*seed), backend, device);
  const std::vector<Case>& cases = all_cases();
  const auto found = std::ranges::find(cases, name, &Case::name);
  require(found != cases.end(), "there is no conformance case named \"", name, "\"");
  return run(*found, backend, device);
}

CheckResult run(const Case& description, const Backend& backend, Device device) {
  try {
    std::string faults = Trial(description, backend, device).faults();
    return {faults.empty() ? Verdict::kPassed : Verdict::kFailed, std::move(faults)};
  } catch (const Error& error) {
    return {error.code() == ErrorCode::kUnsupported ? Verdict::kSkipped : Verdict::kFailed,
            error.what()};
  } catch (const std::bad_alloc&) {
    return {Verdict::kSkipped, "there is not enough memory for this case"};
  }
}

}  // namespace onepass::conformance
