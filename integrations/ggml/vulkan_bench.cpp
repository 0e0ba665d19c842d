// Times attention on ggml's first Vulkan device: ggml's fused op, its unfused ops, and onepass.
//
//   GGML_BACKEND_PATH=libggml-onepass.so vulkan_bench [RANDOM_ROWS]
//
// A graph is a chain of layers with llama.cpp's layout and causal mask. Together their caches are
// too large for the GPU's L2 in decode. Each time is the best of several, taken in turns.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <optional>
#include <random>
#include <vector>

#include "bench_rows.hpp"
#include "vulkan_plugin.hpp"

namespace {

using onepass::ggml::Row;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kMaxNodes = 4096;

/// Normal numbers about means of 1 and -1, so that a layer's output is a fair query for the next.
void fill(ggml_tensor* tensor) {
  constexpr std::size_t kValues = std::size_t{32} * 4099;
  std::mt19937 random(tensor->ne[2]);
  std::normal_distribution<float> normal;
  std::vector<float> values(kValues);
  for (std::size_t i = 0; i < kValues; ++i)
    values[i] = normal(random) + (i % 2 == 0 ? 1.0F : -1.0F);
  std::vector<char> bytes(ggml_row_size(tensor->type, kValues));
  const std::size_t period = bytes.size();
  ggml_quantize_chunk(tensor->type, values.data(), bytes.data(), 0, 1, kValues, nullptr);
  bytes.resize(std::max(ggml_nbytes(tensor), period));
  for (std::size_t at = period; at < bytes.size(); at += period) {
    std::copy_n(bytes.data(), std::min(period, bytes.size() - at), &bytes[at]);
  }
  ggml_backend_tensor_set(tensor, bytes.data(), 0, ggml_nbytes(tensor));
}

class Layers {
 public:
  Layers(ggml_backend_t backend, const Row& row, bool is_fused)
      : backend_(backend),
        context_(ggml_init(
            {kMaxNodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(kMaxNodes, false),
             nullptr, true})) {
    ggml_context* context = context_.get();
    const std::size_t layer_bytes = 2 * ggml_row_size(row.type, row.dims) * row.kv_heads * row.keys;
    count_ = row.queries > 8
                 ? 16
                 : static_cast<int>(std::clamp<std::size_t>((256 << 20) / layer_bytes, 32, 256));
    ggml_tensor* q = ggml_new_tensor_3d(context, GGML_TYPE_F32, row.dims, row.heads, row.queries);
    ggml_tensor* mask = ggml_new_tensor_2d(context, GGML_TYPE_F16, row.keys, row.queries);
    std::vector<ggml_tensor*> caches(std::size_t{2} * count_);
    for (ggml_tensor*& cache : caches)
      cache = ggml_new_tensor_3d(context, row.type, row.dims, row.kv_heads, row.keys);
    inputs_.reset(ggml_backend_alloc_ctx_tensors(context, backend));
    fill(q);
    fill(caches[0]);
    for (ggml_tensor* cache : caches) ggml_backend_tensor_copy(caches[0], cache);
    fill_causal(mask);

    const float scale = 1 / std::sqrt(static_cast<float>(row.dims));
    const auto by_head = [&](ggml_tensor* tensor) {
      return ggml_permute(context, tensor, 0, 2, 1, 3);
    };
    for (std::size_t layer = 0; layer < caches.size(); layer += 2) {
      ggml_tensor* k = by_head(caches[layer]);
      if (is_fused) {
        q = ggml_flash_attn_ext(context, by_head(q), k, by_head(caches[layer + 1]), mask, scale, 0,
                                0);
        ggml_prec_set_acc(q, GGML_PREC_F32);
        continue;
      }
      // Without flash attention, llama.cpp keeps V transposed.
      ggml_tensor* v =
          ggml_reshape_3d(context, caches[layer + 1], row.keys, row.dims, row.kv_heads);
      ggml_tensor* scores = ggml_mul_mat(context, k, by_head(q));
      ggml_prec_set_acc(scores, GGML_PREC_BF16);
      q = ggml_cont(context, by_head(ggml_mul_mat(
                                 context, v, ggml_soft_max_ext(context, scores, mask, scale, 0))));
    }
    graph_ = ggml_new_graph_custom(context, kMaxNodes, false);
    ggml_build_forward_expand(graph_, q);
    ggml_gallocr_alloc_graph(allocator_.get(), graph_);
  }

  /// Runs them all, and returns the time of one.
  [[nodiscard]] double microseconds() const {
    const Clock::time_point start = Clock::now();
    ggml_backend_graph_compute(backend_, graph_);
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count() / count_;
  }

  [[nodiscard]] std::vector<float> output() const {
    const ggml_tensor* last = ggml_graph_node(graph_, -1);
    std::vector<float> values(ggml_nelements(last));
    ggml_backend_tensor_get(last, values.data(), 0, ggml_nbytes(last));
    return values;
  }

 private:
  static void fill_causal(ggml_tensor* mask) {
    const std::int64_t keys = mask->ne[0];
    const std::int64_t queries = mask->ne[1];
    std::vector<ggml_fp16_t> cells(keys * queries);
    for (std::int64_t query = 0; query < queries; ++query) {
      std::fill_n(cells.begin() + query * keys + keys - queries + query + 1, queries - 1 - query,
                  ggml_fp32_to_fp16(-INFINITY));
    }
    ggml_backend_tensor_set(mask, cells.data(), 0, ggml_nbytes(mask));
  }

  ggml_backend_t backend_;
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr inputs_;
  ggml_gallocr_ptr allocator_{ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend_))};
  ggml_cgraph* graph_ = nullptr;
  int count_ = 0;
};

double relative_difference(const std::vector<float>& found, const std::vector<float>& expected) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    error += std::pow(found[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<Row> rows;
  if (argc == 1) {
    rows.assign(std::begin(onepass::ggml::kStandardRows), std::end(onepass::ggml::kStandardRows));
  } else {
    const long count = std::strtol(argv[1], nullptr, 10);
    for (int seed = 0; seed < count; ++seed) rows.push_back(onepass::ggml::random_row(seed));
  }
  if (rows.empty()) {
    std::fputs("the argument is a number of random rows, which must be at least 1\n", stderr);
    return 1;
  }

  ggml_backend_load_all();
  onepass_vulkan_hook* hook = onepass::ggml::find_vulkan_hook();
  if (hook == nullptr || hook->attend == nullptr) {
    std::fputs("this needs a patched ggml with a Vulkan device, and onepass in GGML_BACKEND_PATH\n",
               stderr);
    return 1;
  }
  const auto ours = hook->attend;
  const ggml_backend_ptr backend(ggml_backend_init_by_name("Vulkan0", nullptr));

  std::puts(
      "queries   keys  heads head   kv  unfused     ggml  onepass  ratio  difference (times in "
      "us)");
  for (const Row& row : rows) {
    std::optional<Layers> apart;  // The unfused ops take no quantised V.
    if (row.type == GGML_TYPE_F16) apart.emplace(backend.get(), row, false);
    const Layers layers(backend.get(), row, true);
    double unfused = NAN;
    double theirs = NAN;
    double onepass = NAN;
    std::vector<float> expected;
    const auto take_turns = [&] {
      if (apart) unfused = std::fmin(unfused, apart->microseconds());
      hook->attend = nullptr;
      theirs = std::fmin(theirs, layers.microseconds());
      if (expected.empty()) expected = layers.output();
      hook->attend = ours;
      onepass = std::fmin(onepass, layers.microseconds());
    };
    take_turns();  // This compiles the pipelines. The GPU's clock then takes a while to rise.
    for (const auto end = Clock::now() + std::chrono::milliseconds(400); Clock::now() < end;)
      take_turns();
    std::printf("%7d %6d %3d/%-2d %4d %4s %8.1f %8.1f %8.1f %6.2f %11.1e\n", row.queries, row.keys,
                row.heads, row.kv_heads, row.dims, ggml_type_name(row.type), unfused, theirs,
                onepass, theirs / onepass, relative_difference(layers.output(), expected));
    std::fflush(stdout);
  }
}
