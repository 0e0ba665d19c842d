// Lets clang-tidy read the kernels with no CUDA toolkit. It stands in for what NVRTC predefines,
// and for the text that the host puts before a kernel.
#include <__clang_cuda_builtin_vars.h>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __grid_constant__ __attribute__((grid_constant))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))

#pragma clang force_cuda_host_device begin  // As NVRTC's -default-device.

unsigned long long __cvta_generic_to_shared(const void* pointer);
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

#include "cuda/kernels/backward_config.cuh"
#include "cuda/kernels/byte_scales.cuh"
#include "cuda/kernels/decode_config.cuh"
#include "cuda/kernels/variant_params.cuh"

namespace onepass::cuda {

#if ONEPASS_LINTED >= 6
template <>
struct ChosenVariant<void> : PlainVariant {
  static constexpr bool kHasOptions = ONEPASS_LINTED < 8;
  static constexpr VariantConfig kConfig{.sparse = true,
                                         .score_function = kHasOptions,
                                         .bias = kHasOptions,
                                         .bias_dtype = DType::kBFloat16,
                                         .dropout = kHasOptions};
  using Rule = IntervalRule;
};
#endif

#if ONEPASS_LINTED == 7
constexpr ForwardConfig kForward{
    .key_dtype = DType::kFloat8, .head_dim = 128, .value_dim = 128, .overlap = false};
constexpr QuantizeConfig kQuantize{.head_dim = 128, .value_dim = 128};
#elif ONEPASS_LINTED == 8
constexpr ForwardConfig kForward{.head_dim = 128, .value_dim = 128, .sums_dq = true};
#else
inline constexpr ForwardConfig kForward{.head_dim = 128,
                                        .value_dim = 128,
                                        .softcap = true,
                                        .alibi = true,
                                        .gather = true,
                                        .splits = true};
#endif

#if ONEPASS_LINTED == 1
constexpr DecodeConfig kDecode{.head_dim = 128, .value_dim = 128, .alibi = true, .stages = 2};
#elif ONEPASS_LINTED == 2
constexpr DecodeConfig kDecode{
    .head_dim = 64, .value_dim = 512, .latent = true, .wide = true, .key_rows = 64, .stages = 2};
#elif ONEPASS_LINTED >= 4 && ONEPASS_LINTED <= 6
constexpr BackwardConfig kBackward{
    .head_dim = 80, .value_dim = 80, .softcap = true, .alibi = true, .query_stages = 2};
inline constexpr DeltaConfig kDelta;
#endif

inline constexpr bool kRowsAreAligned = true;

template <bool kAdd, int kRowsAreDepth, int kLeftRowsAreDepth = 0, int kResults, typename Left>
void wgmma(float (&results)[kResults], const Left& left, unsigned long long right);

}  // namespace onepass::cuda

// Kernels that declare the same shared memory are read one at a time.
#if ONEPASS_LINTED == 1
#include "cuda/kernels/merge_parts.cuh"
#include "cuda/kernels/merge_pieces.cuh"
#include "cuda/kernels/sm80/decode.cuh"
#elif ONEPASS_LINTED == 2
#include "cuda/kernels/sm90/latent.cuh"
#elif ONEPASS_LINTED == 3
#include "cuda/kernels/plan.cuh"
#elif ONEPASS_LINTED == 4
#include "cuda/kernels/deltas.cuh"
#include "cuda/kernels/sinks.cuh"
#include "cuda/kernels/sm90/backward/kernel.cuh"
#elif ONEPASS_LINTED == 5
#include "cuda/kernels/sm80/backward.cuh"
#include "cuda/kernels/sm80/forward.cuh"
#elif ONEPASS_LINTED == 6
#include "cuda/kernels/bias_sum.cuh"
#include "cuda/kernels/common/lookup.cuh"
#include "cuda/kernels/mask_tiles.cuh"
#include "cuda/kernels/sm90/backward/kernel.cuh"
#elif ONEPASS_LINTED == 7
#include "cuda/kernels/sm90/forward.cuh"
#include "cuda/kernels/sm90/quantize.cuh"
#elif ONEPASS_LINTED == 8
#include "cuda/kernels/sm90/forward.cuh"
#else
#include "cuda/kernels/copy.cuh"
#include "cuda/kernels/merge.cuh"
#include "cuda/kernels/sm90/forward.cuh"
#include "cuda/kernels/write_cache.cuh"
#endif

#pragma clang force_cuda_host_device end
