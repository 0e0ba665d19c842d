// The description of one conformance case: a problem in words, with no memory yet.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "onepass/problem.hpp"

namespace onepass::conformance {

/// The queries, or the keys. They get `seqused` if any sequence has padding.
struct Lengths {
  std::vector<int> used;
  bool packed = false;
  int padding = 0;      ///< Rows after each sequence, or after the longest if they are dense.
  int rows_before = 0;  ///< Packed: rows before the first sequence.
  int rows_after = 0;   ///< Packed: rows after the last.
};

inline Lengths dense(int batch, int tokens) { return {.used = std::vector(batch, tokens)}; }
inline Lengths padded(const std::vector<int>& used) { return {.used = used, .padding = 5}; }
inline Lengths packed(const std::vector<int>& used) { return {.used = used, .packed = true}; }

enum Axis : int { kBatch, kToken, kHead, kDim };

/// How a tensor lies in memory.
struct Layout {
  bool heads_first = false;  ///< Heads come before tokens.
  int offset = 0;            ///< Elements past an aligned address.
  int dim_stride = 1;
  int row_gap = 0;                ///< Unused elements after each row.
  std::optional<Axis> reversed;   ///< Its stride is negative.
  std::optional<Axis> broadcast;  ///< Its stride is 0.
};

/// One element of q, k or v.
struct Element {
  int sequence;
  int token;
  int head;
  int dim;
  int length;   ///< The sequence's tokens.
  float noise;  ///< A normal random number.
};

/// Gives each element its value. If empty, that is its noise.
using Values = std::function<float(const Element&)>;

enum class Slopes : int { kNone, kPerHead, kPerSequence };

/// Replaces the contents of one of the problem's length vectors.
struct BadLengths {
  std::optional<Tensor> Problem::* argument;
  std::vector<std::int64_t> values;
};

/// What a case of the backward pass has besides its forward call.
struct Backward {
  bool dlse = false;
  bool merged = false;  ///< out and lse also cover keys that the call does not have.
  Layout dout_layout;
  Layout gradient_layout;  ///< Of dq, dk and dv.
  Values dout;
};

struct Case {
  Lengths queries = dense(2, 150);
  Lengths keys = queries;
  int heads = 4;
  int kv_heads = heads;
  int head_dim = 64;
  int value_dim = head_dim;
  Mask mask;

  std::optional<float> scale;
  float softcap = 0;
  Slopes alibi = Slopes::kNone;
  std::vector<float> sinks;  ///< Repeated over the heads.
  bool lse = true;

  DType index_dtype = DType::kInt32;
  DType per_head_dtype = DType::kFloat32;  ///< Of slopes and sinks.
  int vector_stride = 1;                   ///< Of lengths, slopes and sinks.
  Layout q_layout;
  Layout k_layout = q_layout;
  Layout v_layout = k_layout;
  Layout out_layout;
  Layout lse_layout = {.heads_first = true};
  bool interleaved = false;  ///< q, k and v are slices, along the heads, of one tensor.

  Values q;
  Values k;
  Values v;
  std::optional<float> padding_value;  ///< For the padding rows of q, k and v, instead of NaN.
  bool exact = false;                  ///< out is known to be representable, and must be hit.
  std::optional<BadLengths> bad_lengths;
  std::optional<Backward> backward;

  // `Cases::add` fills these in.
  std::string name;
  DType dtype = DType::kBFloat16;
};

constexpr Mask kCausal{.causal = true};

/// The types that a case runs in. Each new mix of a 16-bit type, head sizes, softcap and ALiBi
/// costs a GPU a second of compiling, so most cases keep to head sizes 64, 128 and 256.
enum class Types : int { kBFloat16, kBFloat16AndFloat32, kAll };

class Cases {
 public:
  /// Adds "name/bfloat16" and so on.
  void add(const std::string& name, Types types, const Case& description);
  void add(const std::string& name, DType dtype, Case description);

  [[nodiscard]] const std::vector<Case>& all() const { return cases_; }

 private:
  std::vector<Case> cases_;
};

void add_shape_cases(Cases& cases);
void add_feature_cases(Cases& cases);
void add_extreme_cases(Cases& cases);
void add_random_cases(Cases& cases);
void add_backward_cases(Cases& cases);

[[nodiscard]] Case random_case(std::uint64_t seed);

/// The whole suite.
[[nodiscard]] const std::vector<Case>& all_cases();

}  // namespace onepass::conformance
