// Causal attention on the CPU. All scores are equal, so each token gets the mean of the values up
// to its own, and this prints "0 0.5 1 1.5".
#include <cstdint>
#include <iostream>
#include <vector>

#include <onepass/attention.hpp>

namespace {

constexpr std::int64_t kTokens = 4;
constexpr std::int64_t kDim = 64;

/// (batch, tokens, heads, dim), with one sequence and one head.
onepass::Tensor view(std::vector<float>& numbers) {
  return {.data = numbers.data(),
          .dtype = onepass::DType::kFloat32,
          .rank = 4,
          .shape = {1, kTokens, 1, kDim},
          .strides = {kTokens * kDim, kDim, kDim, 1}};
}

}  // namespace

int main() {
  std::vector<float> q(kTokens * kDim, 1);
  std::vector<float> k(kTokens * kDim, 1);
  std::vector<float> v(kTokens * kDim);
  std::vector<float> out(kTokens * kDim);
  for (int token = 0; token < kTokens; ++token) v[token * kDim] = static_cast<float>(token);

  try {
    onepass::attention(
        {.q = view(q), .k = view(k), .v = view(v), .out = view(out), .mask = {.causal = true}});
  } catch (const onepass::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }

  for (int token = 0; token < kTokens; ++token) std::cout << out[token * kDim] << ' ';
  std::cout << '\n';
}
