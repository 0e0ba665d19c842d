// A case, laid out in host memory.
#pragma once

#include <cstddef>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "conformance/case.hpp"
#include "conformance/random.hpp"
#include "core/portable/range.hpp"
#include "onepass/backward.hpp"
#include "onepass/plan.hpp"
#include "onepass/problem.hpp"

namespace onepass::conformance {

/// Fills all memory that holds no input. It reads as NaN in every float type.
constexpr std::byte kPoison{0xff};

/// The memory of one tensor, between two guard bands.
struct Buffer {
  static constexpr std::size_t kGuardBytes = 16384;

  Buffer(const char* name, std::size_t size) : name(name), bytes(size + 2 * kGuardBytes, kPoison) {}

  /// `std::vector` would compare a byte at a time.
  bool operator==(const Buffer& other) const {
    return bytes.size() == other.bytes.size() &&
           std::memcmp(bytes.data(), other.bytes.data(), bytes.size()) == 0;
  }

  const char* name;
  std::vector<std::byte> bytes;
  /// The unused start of a far tensor, which comes before `bytes`. Only the device's copy has it.
  std::size_t skipped_bytes = 0;
};

class Fixture {
 public:
  explicit Fixture(const Case& description);
  Fixture(const Fixture&) = delete;
  Fixture& operator=(const Fixture&) = delete;

  /// Calls that together write the same bits as `problem`.
  struct Retelling {
    std::string name;
    std::vector<Problem> pieces;
  };

  // The tensors of these point into `buffers`.
  Problem problem;
  std::optional<Problem> planning;  ///< `make_plan` must get it before the others run.
  std::vector<Retelling> retellings;
  std::optional<BackwardProblem> backward;  ///< If there is one, it runs in the place of `problem`.
  std::optional<Tensor> tiles;              ///< For the mask of a run that prepares them.
  std::vector<Buffer> buffers;

  /// Every tensor that `problem` has, but for those of its functions.
  static std::vector<Tensor*> tensors_of(Problem& problem);
  static std::vector<Tensor*> tensors_of(BackwardProblem& problem);
  static std::vector<Tensor*> tensors_of(Pattern& pattern);  ///< In the order of its fields.

  /// Poisons the elements of the outputs again, and nothing between them.
  void poison_outputs();

 private:
  Tensor allocate(const char* name, DType dtype, Tensor::Extents shape, const Layout& layout);
  Tensor rows(const char* name, DType dtype, const Lengths& lengths, int heads, int dims,
              const Layout& layout);
  Tensor vector(const char* name, DType dtype, std::int64_t size);
  Tensor indices(const char* name, const std::vector<std::int64_t>& values);
  void add_inputs(const Lengths& slots);
  void add_outputs();
  Tensor row_numbers(const char* name);
  void add_lengths(const Lengths& keys);
  void add_score_options();
  void fill_inputs();
  void spoil_lengths(const BadLengths& bad);

  // These are in fixture_backward.cpp.
  void add_gradients(const Backward& description);
  void complete_backward(BackwardProblem& gradients, bool merged);

  // These are in fixture_variant.cpp.
  Tensor empty_table(const char* name, const Contents& contents);
  Tensor filled_table(const Contents& contents);
  void add_variant();

  // These are in fixture_cache.cpp.
  /// Where the keys go. The numbers leave out the start of a far tensor.
  struct Placement {
    Lengths keys;                                  ///< With their left padding.
    Lengths slots;                                 ///< The first two axes of k and v.
    std::vector<std::int64_t> entries;             ///< Of each sequence.
    std::vector<std::vector<std::int64_t>> pages;  ///< Of each sequence.
    int entry_count = 0;
  };
  Placement place_keys();
  void place_pages(Placement& placement);
  void add_cache_layout(const Placement& placement);
  void add_quantization();
  void spoil_unused_pages();
  void add_plan();
  void fill_with_garbage(const Tensor& plan);
  void change_lengths();
  void add_retellings();
  [[nodiscard]] Problem piece_of(int sequence, Range queries, const Tensor& numbers,
                                 bool packed) const;

  const Case& case_;
  Random random_;
  std::vector<NamedTensor> mask_tensors_;
  std::vector<NamedTensor> score_tensors_;
};

}  // namespace onepass::conformance
