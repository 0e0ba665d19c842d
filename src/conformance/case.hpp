// The description of one conformance case: a problem in words, with no memory yet.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "conformance/random.hpp"
#include "conformance/variant.hpp"
#include "onepass/problem.hpp"

namespace onepass::conformance {

/// The queries, or the keys. They get `seqused` if any sequence has padding.
struct Lengths {
  std::vector<int> used;
  bool packed = false;
  int padding = 0;      ///< Rows after each sequence, or after the longest if they are dense.
  int rows_before = 0;  ///< Packed: rows before the first sequence.
  int rows_after = 0;   ///< Packed: rows after the last.

  [[nodiscard]] int longest_with_padding() const {
    return (used.empty() ? 0 : std::ranges::max(used)) + padding;
  }
};

inline Lengths dense(int batch, int tokens) { return {.used = std::vector(batch, tokens)}; }
inline Lengths padded(const std::vector<int>& used) { return {.used = used, .padding = 5}; }
inline Lengths packed(const std::vector<int>& used) { return {.used = used, .packed = true}; }
/// As long as the longest sequence, so a page table has no column to spare.
inline Lengths cached(const std::vector<int>& used) { return {.used = used}; }

/// Random lengths, of which some are 0.
inline std::vector<int> ragged(int count, int longest) {
  Random random(count + longest);
  std::vector<int> lengths(count);
  for (int& length : lengths) length = random.one_in(8) ? 0 : random.between(1, longest);
  return lengths;
}

enum Axis : int { kBatch, kToken, kHead, kDim };

/// How a tensor lies in memory.
struct Layout {
  bool heads_first = false;  ///< Heads come before tokens.
  int offset = 0;            ///< Elements past an aligned address.
  int dim_stride = 1;
  int row_gap = 0;                ///< Unused elements after each row.
  std::optional<Axis> reversed;   ///< Its stride is negative.
  std::optional<Axis> broadcast;  ///< Its stride is 0.
  bool far = false;               ///< Unused batch entries, or pages, fill the first 2^31 elements.
};

/// Which of q, k and v are views of one tensor.
enum class Storage : int {
  kSeparate,
  kQkvByHeads,
  kKvByHeads,
  kKvByDims,  ///< Each row holds v and then k, as in a latent cache.
};

/// Sequences that start with the first one's pages.
struct Prefix {
  int keys = 0;
  std::vector<int> sequences;
};

/// `kSigned` ones are for each head too, and may be negative or zero.
enum class Descales : int { kNone, kPerHead, kScalar, kSigned };

/// What makes the keys a cache. Entries and pages come in a shuffled order, with some to spare.
struct Cache {
  int page_size = 0;  ///< 0: contiguous.
  bool batch_indices = false;
  std::vector<int> left_padding;     ///< Repeated over the sequences.
  std::vector<Prefix> prefixes;      ///< Shorter ones first, where they nest.
  std::optional<DType> dtype;        ///< If it is not q's.
  std::optional<DType> value_dtype;  ///< If it is not k's.
  bool float8_queries = false;
  Descales descales = Descales::kNone;
};

/// How the case's keys were dealt to ranks.
struct Ranks {
  int world_size = 1;
  int rank = 0;
  std::vector<int> total_keys;
};

enum class Planning : int {
  kNone,
  kOptional,  ///< It runs once more with a plan, which must change no bit. Serving's default.
  kFresh,
  kOfAnotherLayer,  ///< One that is plainly causal, and has one query head for each KV head.
  kStale,           ///< The lengths change after the plan is made.
  kGarbage,         ///< The plan's words are random.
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

/// Replaces the contents of one of the problem's index tensors.
struct BadLengths {
  std::function<std::optional<Tensor>&(Problem&)> argument;
  std::vector<std::int64_t> values;  ///< Repeated to fill it.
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

  Cache cache;
  bool latent = false;  ///< It has qv.
  Ranks ranks;
  Planning plan = Planning::kNone;
  int sharers = 0;  ///< How many sequences a fresh plan must put in groups.
  /// Each sequence is then run again alone, and cut into chunks, and must give the same bits. The
  /// queries must be packed, with no padding.
  bool batch_invariant = false;
  bool quantize = false;
  int max_seqlen_q = 0;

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
  Storage storage = Storage::kSeparate;

  Values q;
  Values k;
  Values v;
  std::optional<float> padding_value;  ///< For the padding rows of q, k and v, instead of NaN.
  bool exact = false;                  ///< out is known to be representable, and must be hit.
  std::optional<BadLengths> bad_lengths;
  std::optional<Backward> backward;
  Variant variant;

  // `Cases::add` fills these in.
  std::string name;
  DType dtype = DType::kBFloat16;

  [[nodiscard]] bool has_bad_indices() const { return bad_lengths || variant.bad_indices; }
  /// A GPU may multiply its prompts in eight bits.
  [[nodiscard]] bool is_lossy() const { return quantize || cache.float8_queries; }
};

constexpr Mask kCausal{.causal = true};

/// The part of a case that one rank computes.
inline Case dealt(Case description, int world_size, int rank) {
  description.ranks = {world_size, rank, description.keys.used};
  for (int& used : description.keys.used) used = (used + world_size - 1 - rank) / world_size;
  return description;
}

/// One key, in the middle, scores `lead` above the ordinary scores of all others.
inline Case ruled(Case description, float lead) {
  description.scale = 0.125F;
  description.q = [](const Element& at) { return at.dim == 0 ? 8 : at.noise / 4; };
  description.k = [lead](const Element& at) {
    if (at.token == at.length / 2) return at.dim == 0 ? lead : 0;
    return at.dim == 0 ? 0 : at.noise;
  };
  return description;
}

inline Values constant(float value) {
  return [value](const Element&) { return value; };
}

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
void add_variant_cases(Cases& cases);
void add_eight_bit_cases(Cases& cases);
// The names of the other cases with a cache start with "serving/".
void add_cache_cases(Cases& cases);
void add_serving_cases(Cases& cases);
void add_plan_cases(Cases& cases);
void add_block_cases(Cases& cases);

// These keep a layer's types, head sizes and options, and draw the rest.
[[nodiscard]] Case with_random_batch(Case description, Random& random);
[[nodiscard]] Case with_random_step(Case description, Random& random);
// These keep to layers whose GPU kernels other cases compile too.
[[nodiscard]] Case random_case(std::uint64_t seed);
[[nodiscard]] Case random_serving_case(std::uint64_t seed);

/// The case named "random/SEED", which may have any feature. It is not among `all_cases`.
[[nodiscard]] Case random_problem(std::uint64_t seed);

/// The whole suite.
[[nodiscard]] const std::vector<Case>& all_cases();

}  // namespace onepass::conformance
