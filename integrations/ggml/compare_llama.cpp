// Runs a model in an unmodified llama.cpp with and without the plug-in, in turns, and compares the
// logits and the speed. Every setting but the sizes, the threads and the cache type is the default.
#include <ggml-backend.h>
#include <llama-cpp.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "vulkan_plugin.hpp"

namespace {

constexpr int kGeneratedTokens = 32;
constexpr int kRounds = 3;

struct Result {
  double prompt_rate = 0;  ///< The best, in tokens a second.
  double generation_rate = 0;
  std::vector<float> logits;  ///< Of each generated token.
};

ggml_type type_named(const std::string& name) {
  for (int number = 0; number < GGML_TYPE_COUNT; ++number) {
    const auto type = static_cast<ggml_type>(number);
    if (ggml_blck_size(type) > 0 && name == ggml_type_name(type)) return type;
  }
  throw std::invalid_argument("ggml has no type named " + name);
}

double tokens_a_second(llama_context* context, std::span<llama_token> tokens) {
  const auto count = static_cast<int>(tokens.size());
  const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
  llama_pos position = llama_memory_seq_pos_max(llama_get_memory(context), 0);
  for (const llama_token token : tokens) {
    llama_batch_ext_set_pos(batch.get(), llama_batch_ext_add_token(batch.get(), 0, token),
                            &++position);
  }
  llama_batch_ext_set_output_logits(batch.get(), count - 1, true);
  const auto start = std::chrono::steady_clock::now();
  if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
    throw std::runtime_error("llama_process failed");
  }
  llama_synchronize(context);
  return count / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Both sides are fed the same tokens, whatever they would have chosen.
void run(llama_context* context, std::span<llama_token> tokens, int vocabulary, Result& result) {
  llama_memory_clear(llama_get_memory(context), /*data=*/false);
  const std::size_t prompt = tokens.size() - kGeneratedTokens;
  result.prompt_rate = std::max(result.prompt_rate, tokens_a_second(context, tokens.first(prompt)));
  result.logits.clear();
  double seconds = 0;
  for (llama_token& token : tokens.last(kGeneratedTokens)) {
    seconds += 1 / tokens_a_second(context, {&token, 1});
    const float* logits = llama_get_logits_ith(context, -1);
    result.logits.insert(result.logits.end(), logits, logits + vocabulary);
  }
  result.generation_rate = std::max(result.generation_rate, kGeneratedTokens / seconds);
}

void report(const Result& stock, const Result& served, int vocabulary) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < stock.logits.size(); ++i) {
    error += std::pow(served.logits[i] - stock.logits[i], 2);
    size += std::pow(stock.logits[i], 2);
  }
  const auto choice = [&](const Result& result, std::ptrdiff_t token) {
    const auto first = result.logits.begin() + token * vocabulary;
    return std::max_element(first, first + vocabulary) - first;
  };
  int same = 0;
  for (int token = 0; token < kGeneratedTokens; ++token) {
    same += choice(stock, token) == choice(served, token) ? 1 : 0;
  }
  std::printf("prompt: %.0f -> %.0f tokens/s\ngeneration: %.1f -> %.1f tokens/s\n",
              stock.prompt_rate, served.prompt_rate, stock.generation_rate, served.generation_rate);
  std::printf("logits: relative difference %.1e, the same best token in %d of %d\n",
              std::sqrt(error / size), same, kGeneratedTokens);
}

void compare(const char* plugin, const char* model_file, int prompt, ggml_type cache) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
  llama_backend_init();
  const llama_model_ptr model(llama_model_load_from_file(model_file, llama_model_default_params()));
  if (!model) throw std::runtime_error("the model could not be loaded");
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = prompt + kGeneratedTokens;
  settings.n_threads = settings.n_threads_batch =
      static_cast<int>(std::thread::hardware_concurrency());
  settings.type_k = settings.type_v = cache;
  // The plug-in serves only the contexts that are made after it is loaded.
  const llama_context_ptr stock(llama_init_from_model(model.get(), settings));
  if (ggml_backend_load(plugin) == nullptr)
    throw std::runtime_error("the plug-in could not be loaded");
  const llama_context_ptr served(llama_init_from_model(model.get(), settings));
  if (!stock || !served) throw std::runtime_error("the contexts could not be made");

  // A run of tokens that repeats, so that predicting it takes attention.
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model.get()));
  std::vector<llama_token> tokens(settings.n_batch);
  for (int i = 0; i < std::ssize(tokens); ++i) tokens[i] = (1000 + i % 101 * 37) % vocabulary;
  // Vulkan's hook is for the whole process.
  onepass_vulkan_hook unused{};
  onepass_vulkan_hook* found = onepass::ggml::find_vulkan_hook();
  onepass_vulkan_hook& hook = found == nullptr ? unused : *found;
  const auto attend = hook.attend;
  Result results[2];
  for (int round = 0; round < kRounds; ++round) {
    hook.attend = nullptr;
    run(stock.get(), tokens, vocabulary, results[0]);
    hook.attend = attend;
    run(served.get(), tokens, vocabulary, results[1]);
  }
  report(results[0], results[1], vocabulary);
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 5)
    throw std::invalid_argument("usage: compare_llama PLUGIN MODEL.gguf PROMPT_TOKENS CACHE_TYPE");
  compare(arguments[1], arguments[2], std::max(std::stoi(arguments[3]), 1),
          type_named(arguments[4]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
