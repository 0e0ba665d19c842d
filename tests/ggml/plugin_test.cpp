// The plug-in, loaded as llama.cpp loads it, against ggml's own reference.
#include <dlfcn.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <gmock/gmock.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <random>
#include <vector>

namespace {

struct Layer {
  int queries = 5;
  int keys = 256;
  int heads = 6;
  int kv_heads = 2;
  int batch = 1;
  int head_dim = 64;
  int value_dim = head_dim;
  ggml_type k_type = GGML_TYPE_F32;
  ggml_type v_type = k_type;
  int mask_heads = 1;  ///< 0: no mask.
  float max_bias = 0;
  float softcap = 0;
  bool sinks = false;
  bool v_in_k = false;
  bool kv_rows = false;
  int unknown_parameter = 0;
};

/// Two layers in a row, laid out as llama.cpp lays them out.
class Graph {
 public:
  explicit Graph(const Layer& layer) : layer_(layer) {
    const int cache_batch = layer.kv_rows ? 1 : layer.batch;
    ggml_tensor* q = rows(GGML_TYPE_F32, layer.head_dim, layer.heads, layer.queries, layer.batch);
    ggml_tensor* k = rows(layer.k_type, layer.head_dim, layer.kv_heads, layer.keys, cache_batch);
    ggml_tensor* v =
        layer.v_in_k ? ggml_view_4d(context(), k, layer.value_dim, k->ne[1], k->ne[2], k->ne[3],
                                    k->nb[1], k->nb[2], k->nb[3], 0)
                     : rows(layer.v_type, layer.value_dim, layer.kv_heads, layer.keys, cache_batch);
    result_ = ggml_add(context(), attend(q, k, v),
                       attend(ggml_scale(context(), ggml_cont(context(), q), 2), k, v));
    ggml_build_forward_expand(graph_, result_);
  }

  std::vector<float> run(ggml_backend_t backend) {
    EXPECT_EQ(ggml_backend_graph_compute(backend, graph_), GGML_STATUS_SUCCESS);
    const auto* values = static_cast<float*>(result_->data);
    return {values, values + ggml_nelements(result_)};
  }

 private:
  ggml_context* context() { return context_.get(); }

  static ggml_tensor* filled(ggml_tensor* tensor, const std::function<float(std::int64_t)>& value) {
    std::vector<float> values(ggml_nelements(tensor));
    for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = value(i);
    ggml_quantize_chunk(tensor->type, values.data(), tensor->data, 0, ggml_nrows(tensor),
                        tensor->ne[0], nullptr);
    return tensor;
  }

  ggml_tensor* noise(ggml_tensor* tensor) {
    return filled(tensor, [&](std::int64_t) { return normal_(random_); });
  }

  ggml_tensor* rows(ggml_type type, int dims, int heads, int tokens, int batch) {
    ggml_tensor* tensor = noise(ggml_new_tensor_4d(context(), type, dims, heads, tokens, batch));
    return ggml_permute(context(), tensor, 0, 2, 1, 3);
  }

  /// The last 40 keys are hidden from all, as llama.cpp's padding is.
  [[nodiscard]] bool is_padding(std::int64_t index) const {
    return index % layer_.keys >= layer_.keys - 40;
  }

  ggml_tensor* mask() {
    if (layer_.mask_heads == 0) return nullptr;
    return filled(
        ggml_new_tensor_4d(context(), GGML_TYPE_F16, layer_.keys, layer_.queries, layer_.mask_heads,
                           layer_.batch),
        [&](std::int64_t i) { return is_padding(i) || i % 7 == 3 ? -INFINITY : normal_(random_); });
  }

  ggml_tensor* kv_rows() {
    ggml_tensor* tensor = ggml_new_tensor_2d(context(), GGML_TYPE_I32, layer_.keys, layer_.batch);
    auto* rows = static_cast<std::int32_t*>(tensor->data);
    for (std::int64_t i = 0; i < ggml_nelements(tensor); ++i) {
      rows[i] = is_padding(i) ? -1 : static_cast<std::int32_t>(random_() % layer_.keys);
    }
    return tensor;
  }

  ggml_tensor* attend(ggml_tensor* q, ggml_tensor* k, ggml_tensor* v) {
    const float scale = 1 / std::sqrt(static_cast<float>(layer_.head_dim));
    ggml_tensor* node = layer_.kv_rows
                            ? ggml_flash_attn_ext_rows(context(), q, k, v, mask(), kv_rows(), scale,
                                                       layer_.max_bias, layer_.softcap)
                            : ggml_flash_attn_ext(context(), q, k, v, mask(), scale,
                                                  layer_.max_bias, layer_.softcap);
    if (layer_.sinks)
      ggml_flash_attn_ext_add_sinks(
          node, noise(ggml_new_tensor_1d(context(), GGML_TYPE_F32, layer_.heads)));
    node->op_params[9] = layer_.unknown_parameter;
    return node;
  }

  Layer layer_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): tests repeat.
  std::normal_distribution<float> normal_;
  ggml_context_ptr context_{ggml_init({.mem_size = 64 << 20})};
  ggml_cgraph* graph_ = ggml_new_graph(context());
  ggml_tensor* result_ = nullptr;
};

class Plugin : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(ggml_backend_load(ONEPASS_PLUGIN), nullptr);
    served_ = reinterpret_cast<long long (*)()>(
        dlsym(dlopen(ONEPASS_PLUGIN, RTLD_NOW), "onepass_served_ops"));
  }

  static ggml_backend_ptr cpu(int threads, bool is_reference) {
    ggml_backend_ptr backend(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
    ggml_backend_cpu_set_n_threads(backend.get(), threads);
    void* set_use_reference =
        ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), "ggml_backend_cpu_set_use_ref");
    if (is_reference)
      reinterpret_cast<void (*)(ggml_backend_t, bool)>(set_use_reference)(backend.get(), true);
    return backend;
  }

  /// The bound is on the squared error over the squared result.
  void expect_agreement(const Layer& layer, int served_ops = 2, double bound = 1e-11) const {
    Graph graph(layer);
    const long long before = served_();
    const std::vector<float> ours = graph.run(cpu(3, false).get());
    EXPECT_EQ(served_() - before, served_ops);
    EXPECT_EQ(graph.run(cpu(1, false).get()), ours);
    const std::vector<float> theirs = graph.run(cpu(1, true).get());
    EXPECT_EQ(served_() - before, 2 * served_ops);
    double error = 0;
    double size = 0;
    for (std::size_t i = 0; i < ours.size(); ++i) {
      error += std::pow(ours[i] - theirs[i], 2);
      size += std::pow(theirs[i], 2);
    }
    EXPECT_LT(error / size, bound);
  }

 private:
  long long (*served_)() = nullptr;
};

TEST_F(Plugin, ServesPromptsAndGeneration) {
  expect_agreement({.queries = 70, .batch = 2});
  expect_agreement({.queries = 1, .keys = 2304});
  expect_agreement({.head_dim = 96, .value_dim = 40, .mask_heads = 0});
}

TEST_F(Plugin, ServesEveryOption) {
  expect_agreement({.mask_heads = 6, .softcap = 2, .sinks = true});
  expect_agreement({.max_bias = 8});
  expect_agreement({.batch = 3, .kv_rows = true});
  expect_agreement({.kv_heads = 1, .head_dim = 576, .value_dim = 512, .v_in_k = true});
}

TEST_F(Plugin, ReadsWhatGgmlQuantised) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0,
                               GGML_TYPE_Q4_1, GGML_TYPE_Q5_0, GGML_TYPE_Q5_1, GGML_TYPE_IQ4_NL}) {
    SCOPED_TRACE(ggml_type_name(type));
    expect_agreement({.v_type = type});
    // ggml rounds q to go with such a k. This is the bound of its own tests.
    expect_agreement({.k_type = type}, 2, 5e-4);
  }
}

TEST_F(Plugin, LeavesToGgmlWhatItCannotServe) {
  expect_agreement({.v_type = GGML_TYPE_MXFP4}, 0);
  expect_agreement({.mask_heads = 2}, 0);
  expect_agreement({.head_dim = 576, .value_dim = 512}, 0);
  expect_agreement({.unknown_parameter = 1}, 0);
}

}  // namespace
