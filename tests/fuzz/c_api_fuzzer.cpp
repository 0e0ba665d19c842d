// Calls the C API with problems that are nearly right. A call must either be refused, with a reason
// and with nothing written, or run within its tensors, which the sanitizers watch.
//
// On the CPU the sizes are small and the call runs. On a mock GPU they reach every limit, and only
// the sizes of workspaces are asked for.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "choices.hpp"
#include "onepass/cache.h"
#include "onepass/onepass.h"
#include "tensor_maker.hpp"

namespace onepass::fuzz {
namespace {

class Caller {
 public:
  explicit Caller(Choices& choices)
      : choices_(choices), tensor_(choices, choices.pick({-1, -1, -1, kHopper, kAmpere})) {}

  void call() {
    switch (choices_.below(8)) {
      case 5:
        return write_cache();
      case 6:
        return append();
      case 7:
        return merge();
      default:
        return attend();
    }
  }

 private:
  // As the mock driver numbers them.
  static constexpr int kHopper = 1;
  static constexpr int kAmpere = 56;

  /// Whether `function` accepted its arguments.
  template <typename... Arguments>
  bool accepts(auto function, Arguments... arguments) {
    if (!tensor_.is_usable()) return false;
    const Memory before = tensor_.memory();
    const onepass_status status = function(arguments...);
    if (status == ONEPASS_OK) return true;
    expect(status != ONEPASS_INTERNAL, onepass_last_error());
    expect(std::strlen(onepass_last_error()) > 0, "a refusal has a reason");
    expect(before == tensor_.memory(), "a refused call writes nothing");
    return false;
  }

  void run(auto function, auto... arguments) {
    if (!tensor_.is_on_gpu()) accepts(function, arguments..., &execution_);
  }

  std::int64_t size(std::initializer_list<std::int64_t> usual) {
    return tensor_.is_on_gpu() && choices_.one_in(4) ? edge(choices_) : choices_.pick(usual);
  }
  std::int64_t number(std::initializer_list<std::int64_t> usual) {
    return choices_.one_in(8) ? edge(choices_) : choices_.pick(usual);
  }
  float real(float usual) {
    return choices_.pick({0.0F, 0.0F, 0.0F, usual, usual, 1.0F, -usual, 1e-44F, 3e38F, NAN});
  }
  static std::int64_t product(std::int64_t first, std::int64_t second) {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(first) * second);
  }
  static std::int64_t successor(std::int64_t count) { return count < INT64_MAX ? count + 1 : 0; }
  std::int64_t or_one(std::int64_t whole) { return choices_.one_in(2) ? 1 : whole; }

  onepass_tensor maybe(int dtype, const Shape& shape, const TensorMaker::Values& values = {}) {
    return choices_.one_in(6) ? tensor_(dtype, shape, values) : onepass_tensor{};
  }
  /// Numbers from `most` down, but not below 0.
  TensorMaker::Values up_to(std::int64_t most) {
    const auto count = static_cast<int>(std::clamp<std::int64_t>(most, 0, 255)) + 1;
    return [this, most, count](std::int64_t) { return most - choices_.below(count); };
  }
  onepass_tensor starts(std::int64_t tokens) {
    return tensor_(index_, {successor(batch_)},
                   [tokens](std::int64_t index) { return product(index, tokens); });
  }
  [[nodiscard]] Shape rows(bool packed, std::int64_t tokens, std::int64_t heads,
                           std::int64_t dims) const {
    return packed ? Shape{product(batch_, tokens), heads, dims}
                  : Shape{batch_, tokens, heads, dims};
  }
  [[nodiscard]] Shape query_rows(std::int64_t dims) const {
    return rows(packed_, queries_, heads_, dims);
  }
  [[nodiscard]] Shape row_numbers() const {
    return packed_ ? Shape{heads_, product(batch_, queries_)} : Shape{batch_, heads_, queries_};
  }
  [[nodiscard]] Shape cache_rows(std::int64_t dims) const {
    const std::int64_t elements = dims / values_in(static_cast<DType>(cache_dtype_));
    if (paged_) return {kPages, page_size_, kv_heads_, elements};
    return rows(packed_keys_, keys_, kv_heads_, elements);
  }
  onepass_tensor page_table() {
    if (!paged_) return {};
    const std::int64_t width = page_size_ > 0 ? successor(keys_ / page_size_) : 1;
    return tensor_(index_, {batch_, width}, up_to(kPages - 1));
  }
  onepass_tensor descale() {
    return cache_dtype_ == ONEPASS_FLOAT8 ? maybe(ONEPASS_FLOAT32, {batch_, kv_heads_})
                                          : onepass_tensor{};
  }
  onepass_tensor scale() {
    if (cache_dtype_ != ONEPASS_INT8 && cache_dtype_ != ONEPASS_INT4_PAIR) return {};
    Shape shape = cache_rows(1);
    shape.pop_back();
    return tensor_(ONEPASS_FLOAT32, shape);
  }

  void add_tensors(onepass_problem& problem) {
    const bool narrow_queries = cache_dtype_ == ONEPASS_FLOAT8 && choices_.one_in(2);
    problem.q = tensor_(narrow_queries ? ONEPASS_FLOAT8 : dtype_, query_rows(head_dim_));
    problem.k = tensor_(cache_dtype_, cache_rows(head_dim_));
    problem.v = tensor_(cache_dtype_, cache_rows(value_dim_));
    problem.out = tensor_(dtype_, query_rows(value_dim_));
    if (!choices_.one_in(4)) problem.lse = tensor_(ONEPASS_FLOAT32, row_numbers());
    problem.qv = maybe(dtype_, query_rows(value_dim_));
    if (narrow_queries) problem.q_descale = descale();
    problem.k_descale = descale();
    problem.v_descale = descale();
    problem.k_scale = scale();
    problem.v_scale = scale();
  }

  void add_lengths(onepass_problem& problem) {
    if (packed_) problem.cu_seqlens_q = starts(queries_);
    if (packed_keys_) problem.cu_seqlens_k = starts(keys_);
    problem.seqused_q = maybe(index_, {batch_}, up_to(queries_));
    if (paged_ || choices_.one_in(4)) problem.seqused_k = tensor_(index_, {batch_}, up_to(keys_));
    problem.page_table = page_table();
    problem.batch_indices = maybe(index_, {batch_}, up_to(batch_ > 0 ? batch_ - 1 : 0));
    problem.left_padding = maybe(index_, {batch_}, up_to(3));
    problem.max_seqlen_q = number({0, 1, 9});
    if (!choices_.one_in(6)) return;
    problem.world_size = number({2, 3, 1});
    problem.rank = number({0, 1});
    problem.total_seqused_k =
        tensor_(index_, {batch_}, [&](std::int64_t) { return number({999}); });
  }

  void add_options(onepass_problem& problem) {
    problem.causal = choices_.one_in(2);
    problem.alignment = choices_.pick({0, 0, 0, 0, 1, 1, 2, -1});
    problem.window_left = number({-1, -1, 0, 20});
    problem.window_right = number({-1, -1, 0, 20});
    problem.chunk = number({0, 0, 0, 1, 20});
    scale_ = real(0.1F);
    if (choices_.one_in(3)) problem.scale = &scale_;
    problem.softcap = real(5);
    problem.alibi_slopes =
        maybe(dtype_, choices_.one_in(2) ? Shape{batch_, heads_} : Shape{heads_});
    problem.sinks = maybe(ONEPASS_FLOAT32, {heads_});
    problem.bias = maybe(dtype_, score_axes());
    problem.batch_invariant = choices_.one_in(8);
    problem.quantize = choices_.one_in(16);
    if (choices_.one_in(6)) {
      problem.dropout = real(0.3F);
      problem.seed = tensor_(ONEPASS_INT64, {1});
    }
    for (onepass_function* function : {&problem.mask_function, &problem.score_function}) {
      if (!choices_.one_in(16)) continue;
      named_ = {choices_.pick<const char*>({"table", "", "key", "1st", nullptr}),
                tensor_(dtype_, score_axes())};
      *function = {choices_.pick<const char*>({"return batch + head;", "", nullptr}),
                   choices_.pick<const char*>({nullptr, "return 1;"}), &named_,
                   choices_.pick<std::size_t>({0, 1, 9})};
    }
  }

  Shape score_axes() { return {or_one(batch_), or_one(heads_), or_one(queries_), or_one(keys_)}; }

  void add_pattern(onepass_pattern& pattern) {
    pattern.kind = choices_.one_in(3) ? choices_.below(ONEPASS_INTERVALS + 2) : ONEPASS_NO_PATTERN;
    if (pattern.kind == ONEPASS_NO_PATTERN) return;
    pattern.block_queries = number({1, 0, 7, 64});
    pattern.block_keys = number({1, 0, 7, 64});
    const Shape axes = score_axes();
    Shape lists{axes[0], axes[1], choices_.one_in(2) ? 1 : number({1, 2, 3})};
    onepass_tensor* tensors = pattern.tensors;
    if (pattern.kind == ONEPASS_BOOLEAN_MASK) {
      tensors[0] = tensor_(ONEPASS_BOOL, axes);
    } else if (pattern.kind == ONEPASS_BLOCK_LISTS || pattern.kind == ONEPASS_BLOCKS_AND_COLUMNS) {
      for (const int first : {0, 2}) {
        tensors[first] = tensor_(index_, lists, up_to(3));
        tensors[first + 1] = tensor_(index_, {lists[0], lists[1], lists[2], 3}, up_to(1));
      }
    } else if (pattern.kind == ONEPASS_DOCUMENTS) {
      tensors[0] = tensor_(index_, {axes[0], axes[3]});
      tensors[1] = maybe(index_, {axes[0], axes[2]});
    } else if (pattern.kind == ONEPASS_PREFIX_LM) {
      tensors[0] = tensor_(index_, {axes[0]});
    } else if (pattern.kind == ONEPASS_TREE) {
      tensors[0] = tensor_(index_, {axes[0], axes[2]}, [](std::int64_t at) { return at % 2 - 1; });
    } else {
      tensors[0] = tensor_(index_, {axes[0], axes[1], axes[3]});
      for (const int each : {1, 2, 3}) tensors[each] = maybe(index_, {axes[0], axes[1], axes[3]});
    }
  }

  /// Plans and tiles are sometimes left as garbage, which must do no harm.
  void prepare(onepass_problem& problem) {
    std::int64_t words = 0;
    if (choices_.one_in(6) && accepts(onepass_plan_words, batch_, &words)) {
      problem.plan = tensor_(ONEPASS_INT32, {words});
      if (!choices_.one_in(3)) run(onepass_make_plan, &problem);
    }
    if (choices_.one_in(3) && accepts(onepass_mask_tile_words, &problem, &words)) {
      problem.mask_tiles = tensor_(ONEPASS_INT32, {words});
      if (!choices_.one_in(3)) run(onepass_make_mask_tiles, &problem);
    }
  }

  void attend() {
    onepass_problem problem;
    onepass_problem_init(&problem);
    const bool has_gradients = choices_.one_in(3);
    add_tensors(problem);
    add_lengths(problem);
    add_options(problem);
    add_pattern(problem.pattern);
    prepare(problem);
    std::size_t bytes = 0;
    if (has_gradients) return differentiate(problem);
    if (accepts(onepass_workspace_bytes, &problem, &bytes)) run(onepass_attention, &problem);
  }

  void differentiate(const onepass_problem& problem) {
    const onepass_tensor& bias = problem.bias;
    const onepass_gradients gradients{
        .dout = tensor_(dtype_, query_rows(value_dim_)),
        .dlse = maybe(ONEPASS_FLOAT32, row_numbers()),
        .dq = tensor_(dtype_, query_rows(head_dim_)),
        .dk = tensor_(dtype_, cache_rows(head_dim_)),
        .dv = tensor_(dtype_, cache_rows(value_dim_)),
        .dsinks = maybe(ONEPASS_FLOAT32, {heads_}),
        .dbias = maybe(dtype_, {std::begin(bias.shape), std::end(bias.shape)})};
    std::size_t bytes = 0;
    if (!accepts(onepass_backward_workspace_bytes, &problem, &gradients, &bytes)) return;
    if (tensor_.is_on_gpu()) return;
    std::vector<std::byte> workspace(choices_.one_in(16) ? bytes / 2 : bytes, std::byte{0xff});
    execution_.workspace = workspace.data();
    execution_.workspace_bytes = workspace.size();
    run(onepass_attention_backward, &problem, &gradients);
  }

  onepass_cache_update update() {
    packed_keys_ = false;
    return {.k = tensor_(dtype_, rows(packed_, queries_, kv_heads_, head_dim_)),
            .v = tensor_(dtype_, rows(packed_, queries_, kv_heads_, value_dim_)),
            .k_cache = tensor_(cache_dtype_, cache_rows(head_dim_)),
            .v_cache = tensor_(cache_dtype_, cache_rows(value_dim_)),
            .k_descale = descale(),
            .v_descale = descale(),
            .k_scale = scale(),
            .v_scale = scale()};
  }

  void write_cache() {
    const onepass_cache_update rows = update();
    const onepass_tensor slots = tensor_(index_, {product(batch_, queries_)});
    run(onepass_write_cache, &rows, &slots);
  }

  void append() {
    onepass_append_problem problem{.update = update(),
                                   .cache_seqlens = tensor_(index_, {batch_}, up_to(9)),
                                   .seqused_k = tensor_(ONEPASS_INT32, {batch_}),
                                   .cu_seqlens = packed_ ? starts(queries_) : onepass_tensor{},
                                   .page_table = page_table(),
                                   .batch_indices = maybe(index_, {batch_}, up_to(1)),
                                   .rotary_interleaved = choices_.one_in(2),
                                   .rotary_fixed_queries = choices_.one_in(2),
                                   .world_size = number({0, 1, 3}),
                                   .rank = number({0, 0, 1})};
    if (choices_.one_in(2)) {
      const Shape angles{size({90, 3}), size({1, 4, 16})};
      problem.rotary_cos = tensor_(dtype_, angles);
      problem.rotary_sin = tensor_(dtype_, angles);
      problem.rotary_positions = maybe(index_, {batch_});
    }
    if (choices_.one_in(2)) {
      problem.q = tensor_(dtype_, query_rows(head_dim_));
      problem.turned_q = tensor_(dtype_, query_rows(head_dim_));
      if (choices_.one_in(3)) problem.cu_seqlens_q = starts(queries_);
    }
    run(onepass_append, &problem);
  }

  void merge() {
    // The last is the merged one.
    std::vector<onepass_result> results(choices_.pick({3, 2, 1, 33, 34}));
    for (onepass_result& result : results) {
      result = {tensor_(dtype_, query_rows(value_dim_)), tensor_(ONEPASS_FLOAT32, row_numbers())};
    }
    run(onepass_merge, results.data(), results.size() - 1, &results.back());
  }

  static constexpr std::int64_t kPages = 5;

  Choices& choices_;
  TensorMaker tensor_;
  onepass_execution execution_{.threads = 1};
  float scale_ = 0;
  onepass_named_tensor named_{};

  int dtype_ = choices_.pick({ONEPASS_BFLOAT16, ONEPASS_FLOAT16, ONEPASS_FLOAT32});
  int cache_dtype_ = choices_.one_in(3) ? choices_.below(ONEPASS_IQ4_NL + 1) : dtype_;
  int index_ = choices_.pick({ONEPASS_INT32, ONEPASS_INT64});
  std::int64_t batch_ = size({2, 1, 0, 3});
  std::int64_t queries_ = size({3, 1, 0, 9, 17, 65});
  std::int64_t keys_ = size({17, 1, 0, 3, 64, 130, 2100});
  std::int64_t kv_heads_ = size({1, 1, 2, 2, 0});
  std::int64_t heads_ = product(kv_heads_, size({1, 1, 2, 3, 0}));
  std::int64_t head_dim_ = size({32, 1, 2, 8, 17, 64, 288});
  std::int64_t value_dim_ = choices_.one_in(3) ? size({32, 1, 18, 512}) : head_dim_;
  std::int64_t page_size_ = size({16, 1, 3, 0});
  bool packed_ = choices_.one_in(3);
  bool paged_ = choices_.one_in(3);
  bool packed_keys_ = !paged_ && choices_.one_in(3);
};

}  // namespace
}  // namespace onepass::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  onepass::fuzz::Choices choices({bytes, size});
  onepass::fuzz::Caller(choices).call();
  return 0;
}
