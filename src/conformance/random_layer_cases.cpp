// One problem for every seed, for the combinations that nobody thought to list.
//
// A GPU compiles kernels for each kind of layer. So neighbouring seeds take turns among a few
// layers, and two generators keep apart what decides a kernel and what is only an argument.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>

#include "conformance/case.hpp"
#include "conformance/patterns.hpp"
#include "conformance/random.hpp"
#include "core/backward_call.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum DType;

/// What sets a layer apart. Each family goes through its forms in turn, so that none is missed.
enum class Family : int { kPlain, kMasked, kScored, kServing, kBeyondCuda, kCount };

constexpr int kFamilies = static_cast<int>(Family::kCount);
constexpr int kForms = 8;
constexpr std::uint64_t kLayersInRun = std::uint64_t{kFamilies} * kForms;
constexpr std::uint64_t kSeedsInRun = 3000;

class Generator {
 public:
  explicit Generator(std::uint64_t seed)
      : family_(static_cast<Family>(seed % kFamilies)),
        form_(static_cast<int>(seed / kFamilies % kForms)),
        kernel_(Random(family_ == Family::kBeyondCuda
                           ? seed
                           : seed / kSeedsInRun * kLayersInRun + seed % kLayersInRun)
                    .bits()),
        argument_(Random(~seed).bits()) {}

  Case problem() {
    choose_layer();
    const bool has_cache = case_.cache.dtype || case_.latent;
    const bool may_train = !has_cache && !case_.quantize && case_.variant.max_bias == 0 &&
                           std::max(case_.head_dim, case_.value_dim) <= kMaxBackwardHeadDim;
    if (case_.batch_invariant || argument_.one_in(has_cache ? 2 : 3)) {
      return with_random_step(case_, argument_);
    }

    case_ = with_random_batch(case_, argument_);
    if (may_train && argument_.one_in(2)) add_gradients();
    return case_;
  }

 private:
  void choose_layer() {
    case_.dtype = kernel_.pick({kBFloat16, kBFloat16, kFloat16});
    choose_head_sizes();
    choose_score_options();
    const bool has_more = kernel_.one_in(3);
    const int other_form = kernel_.between(0, kForms - 2);  // The last forms are functions.
    switch (family_) {
      case Family::kMasked:
        add_mask(form_);
        break;
      case Family::kScored:
        add_score_change(form_);
        if (has_more) add_mask(other_form);
        break;
      case Family::kServing:
        add_serving_mode(form_);
        if (has_more && !case_.batch_invariant) add_mask(other_form);
        break;
      case Family::kBeyondCuda:
        choose_layer_beyond_cuda();
        break;
      default:
        break;
    }
    // The bounds for eight bits hold only while the scores' errors are small.
    if (!case_.is_lossy()) add_large_values();
  }

  /// Kernels round head sizes up, so a few dims fewer need no new one.
  void choose_head_sizes() {
    const auto any_size = [&] { return 8 * kernel_.between(1, 32); };
    const int size = kernel_.pick({64, 64, 128, 128, 256, any_size(), any_size(), any_size()});
    case_.head_dim = size;
    case_.value_dim = kernel_.one_in(4) ? any_size() : size;
    if (!argument_.one_in(4)) return;
    const int fewer = argument_.between(1, 7);
    case_.head_dim -= fewer;
    case_.value_dim -= fewer;
  }

  void choose_score_options() {
    if (kernel_.one_in(4)) case_.softcap = argument_.pick({1.0F, 3.0F, 50.0F});
    if (kernel_.one_in(4)) case_.alibi = argument_.pick({Slopes::kPerHead, Slopes::kPerSequence});
    if (!argument_.one_in(4)) return;
    // On CUDA a scale that is not positive takes ALiBi's kernels.
    const float sign = case_.alibi == Slopes::kNone ? 1 : argument_.pick({1.0F, -1.0F, 0.0F});
    case_.scale = sign * argument_.pick({0.02F, 0.1F});
  }

  /// Sharp rows move the softmax's maximum by leaps, and values off centre do not cancel.
  void add_large_values() {
    const float size = argument_.pick({1.0F, 1.0F, 1.0F, 4.0F, 30.0F});
    const float centre = argument_.pick({0.0F, 0.0F, 2.0F});
    case_.q = [size](const Element& at) { return size * at.noise; };
    case_.v = [centre](const Element& at) { return centre + at.noise; };
  }

  std::string_view any_axes() {
    return argument_.pick<std::string_view>(
        {"bhqk", "bhqk", "hqk", "bqk", "qk", "bk", "hk", "k", "q", "bh", ""});
  }

  Contents any_table_layout() {
    if (argument_.one_in(2)) return {};
    return {.offset = argument_.between(0, 3),
            .row_gap = argument_.between(0, 3),
            .stride = argument_.pick({1, 1, 2}),
            .transposed = argument_.one_in(4)};
  }

  BlockShape any_block() {
    return {argument_.pick({1, 32, 48, 64, 128}), argument_.pick({3, 8, 64, 80, 128})};
  }

  /// Each draw has a statement of its own, since compilers order a call's arguments differently.
  PatternMaker pattern_of(int form) {
    const std::string_view axes = argument_.one_in(8) ? "gqk" : any_axes();
    const Contents layout = any_table_layout();
    const BlockShape block = any_block();
    const bool has_second_table = argument_.one_in(2);
    const int length = argument_.between(1, 300);
    switch (form) {
      case 0:
        return boolean(axes, {}, layout);
      case 1:
        return argument_.one_in(2) ? boolean(axes, block, layout)
                                   : block_lists(block, has_second_table);
      case 2:
        return blocks_and_columns();
      case 3:
        return documents(length, has_second_table);
      case 4:
        return prefix_lm({1.0 * length, 0, 64});
      case 5:
        return tree();
      default:
        return intervals(argument_.pick<std::string_view>({"", "1", "3", "123"}));
    }
  }

  void add_mask(int form) {
    if (form < kForms - 1) {
      case_.variant.pattern = pattern_of(form);
    } else {
      case_.variant.mask_function = window_of_each_head();
    }
  }

  void add_bias(DType dtype) {
    const std::string_view axes = any_axes();
    case_.variant.bias = bias(dtype, axes, any_table_layout());
  }

  void add_score_change(int form) {
    Variant& variant = case_.variant;
    if (form == kForms - 1) {
      variant.score_function = relative_bias();
      return;
    }
    variant.dbias = form != 0;
    if (form < 5) add_bias(form == 1 ? kFloat32 : case_.dtype);
    if (form >= 4) variant.dropout = argument_.pick({0.01F, 0.1F, 0.5F, 0.9F});
  }

  void round_head_sizes_up(int step) {
    case_.head_dim = round_up(case_.head_dim, step);
    case_.value_dim = round_up(case_.value_dim, step);
  }

  void use_narrow_cache(DType dtype) {
    case_.cache.dtype = dtype;
    round_head_sizes_up(values_in(dtype));
    if (dtype != kFloat8) return;
    case_.cache.descales =
        argument_.pick({Descales::kNone, Descales::kPerHead, Descales::kScalar, Descales::kSigned});
  }

  void add_serving_mode(int form) {
    switch (form) {
      case 0:
        return use_narrow_cache(kFloat8);
      case 1:
        return use_narrow_cache(kInt8);
      case 2:
        return use_narrow_cache(kInt4Pair);
      case 3:
        case_.head_dim = kernel_.pick({32, 64});
        case_.value_dim = kernel_.pick({256, 512});
        case_.latent = true;
        return;
      case 4:
        case_.head_dim += 256;
        case_.value_dim += kernel_.pick({0, 256});
        return;
      case 5:
        case_.batch_invariant = true;
        return;
      case 6:
        case_.cache.float8_queries = true;
        round_head_sizes_up(8);
        return use_narrow_cache(kFloat8);
      default:
        case_.head_dim = case_.value_dim = kernel_.pick({64, 128, 256});
        case_.quantize = true;
    }
  }

  /// CUDA compiles nothing for these, so each seed has a layer of its own.
  void choose_layer_beyond_cuda() {
    const auto any_block_type = [&] {
      return kernel_.pick({kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kIq4Nl});
    };
    const bool is_ggml = kernel_.one_in(2);
    if (!is_ggml || !kernel_.one_in(5)) case_.dtype = kFloat32;
    if (is_ggml) {
      round_head_sizes_up(values_in(kQ8_0));
      const DType keys = any_block_type();
      const DType floats = case_.dtype == kFloat32 ? kFloat16 : case_.dtype;
      case_.cache.dtype = case_.dtype == kFloat32 && kernel_.one_in(4) ? floats : keys;
      case_.cache.value_dtype = kernel_.pick({keys, any_block_type(), floats});
    } else if (kernel_.one_in(3)) {
      add_serving_mode(kernel_.between(0, 5));
      if (case_.batch_invariant) return;
    }
    if (kernel_.one_in(4)) add_mask(kernel_.between(0, kForms - 2));
    if (kernel_.one_in(2)) add_score_change(kernel_.between(0, is_ggml ? 3 : kForms - 2));
    if (case_.variant.bias && kernel_.one_in(4)) case_.variant.max_bias = 8;
  }

  void add_gradients() {
    case_.lse = true;
    case_.backward = {.dlse = argument_.one_in(3),
                      .merged = argument_.one_in(5),
                      .dout_layout = case_.v_layout,
                      .gradient_layout = case_.out_layout};
    if (argument_.one_in(10)) case_.backward->dout_layout = {.broadcast = kDim};
  }

  Family family_;
  int form_;
  Random kernel_;    ///< The same for every seed of a layer.
  Random argument_;  ///< The seed's own.
  Case case_;
};

}  // namespace

Case random_problem(std::uint64_t seed) {
  Case description = Generator(seed).problem();
  description.name = concat("random/", seed);
  return description;
}

}  // namespace onepass::conformance
