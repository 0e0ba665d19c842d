// A case, laid out in host memory.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "conformance/case.hpp"
#include "conformance/random.hpp"
#include "onepass/backward.hpp"
#include "onepass/problem.hpp"

namespace onepass::conformance {

/// Fills all memory that holds no input. It reads as NaN in every float type.
constexpr std::byte kPoison{0xff};

/// The memory of one tensor, between two guard bands.
struct Buffer {
  static constexpr std::size_t kGuardBytes = 16384;

  Buffer(const char* name, std::size_t size) : name(name), bytes(size + 2 * kGuardBytes, kPoison) {}

  const char* name;
  std::vector<std::byte> bytes;
};

class Fixture {
 public:
  explicit Fixture(const Case& description);
  Fixture(const Fixture&) = delete;
  Fixture& operator=(const Fixture&) = delete;

  /// Its tensors point into `buffers`.
  Problem problem;
  std::optional<BackwardProblem> backward;  ///< Its forward call is `problem`.
  std::vector<Buffer> buffers;

  /// Every tensor that `problem` has.
  static std::vector<Tensor*> tensors_of(Problem& problem);
  static std::vector<Tensor*> tensors_of(BackwardProblem& problem);

  /// Poisons the elements of the outputs again, and nothing between them.
  void poison_outputs();

 private:
  Tensor allocate(const char* name, DType dtype, Tensor::Extents shape, const Layout& layout);
  Tensor rows(const char* name, const Lengths& lengths, int heads, int dims, const Layout& layout);
  Tensor vector(const char* name, DType dtype, std::int64_t size);
  Tensor indices(const char* name, const std::vector<std::int64_t>& values);
  void add_inputs();
  void add_outputs();
  void add_lengths();
  void add_score_options();
  void fill(const Tensor& tensor, const Lengths& lengths, const Values& values);
  Tensor row_numbers(const char* name);
  void add_gradients(const Backward& description);
  void fill_forward_results(const BackwardProblem& gradients, bool merged);

  const Case& case_;
  Random random_;
};

}  // namespace onepass::conformance
