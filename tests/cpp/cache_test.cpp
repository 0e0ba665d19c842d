// The C API of cache.h, and the number formats behind it.
#include "onepass/cache.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <limits>

#include "core/elements.hpp"

namespace onepass {
namespace {

using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

onepass_tensor dense(void* data, DType dtype, std::initializer_list<std::int64_t> shape) {
  onepass_tensor tensor{
      .data = data, .dtype = static_cast<int>(dtype), .rank = static_cast<int>(shape.size())};
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape.begin()[axis];
    tensor.strides[axis] = stride;
    stride *= tensor.shape[axis];
  }
  return tensor;
}

/// By the format's definition: 4 bits of exponent with a bias of 7, and 3 of fraction.
float float8_magnitude(int code) {
  const int exponent = code >> 3;
  const int significand = (exponent == 0 ? 0 : 8) + (code & 7);
  return std::ldexp(static_cast<float>(significand), (exponent == 0 ? 1 : exponent) - 10);
}

TEST(Float8, EveryNumberAndEveryBoundaryRoundsToNearestEven) {
  const auto expect_code = [](float value, int code) {
    EXPECT_EQ(narrow_float8(value), code) << value;
    EXPECT_EQ(narrow_float8(-value), code | 0x80) << value;
  };
  for (int code = 0; code < 0x7e; ++code) {
    const float middle = (float8_magnitude(code) + float8_magnitude(code + 1)) / 2;
    expect_code(float8_magnitude(code), code);
    expect_code(std::nextafter(middle, 0.0F), code);
    expect_code(middle, code + code % 2);
    expect_code(std::nextafter(middle, kInfinity), code + 1);
  }
  for (const float large : {448.0F, 464.0F, 480.0F, 1e38F, kInfinity}) expect_code(large, 0x7e);
  expect_code(std::numeric_limits<float>::denorm_min(), 0);
  expect_code(std::numeric_limits<float>::quiet_NaN(), 0x7f);
}

TEST(CacheCApi, WritesInt4WithTheLowNibbleFirst) {
  std::array<float, 4> k{16, -15, 5, -2};
  std::array<float, 4> v{};
  std::array<std::uint8_t, 4> k_cache{1, 1, 1, 1};
  std::array<std::uint8_t, 4> v_cache = k_cache;
  std::array<float, 2> k_scale{9, 9};
  std::array<float, 2> v_scale = k_scale;
  const onepass_cache_update update{
      .k = dense(k.data(), DType::kFloat32, {1, 1, 4}),
      .v = dense(v.data(), DType::kFloat32, {1, 1, 4}),
      .k_cache = dense(k_cache.data(), DType::kInt4Pair, {1, 2, 1, 2}),
      .v_cache = dense(v_cache.data(), DType::kInt4Pair, {1, 2, 1, 2}),
      .k_scale = dense(k_scale.data(), DType::kFloat32, {1, 2, 1}),
      .v_scale = dense(v_scale.data(), DType::kFloat32, {1, 2, 1})};
  std::int64_t slot = 1;
  const onepass_tensor slots = dense(&slot, DType::kInt64, {1});

  ASSERT_EQ(onepass_write_cache(&update, &slots, nullptr), ONEPASS_OK) << onepass_last_error();
  EXPECT_THAT(k_cache, ElementsAre(1, 1, 0x78, 0x1e));  // -8, 7, -2 and 1.
  EXPECT_THAT(k_scale, ElementsAre(9, -2));
  EXPECT_THAT(v_cache, ElementsAre(1, 1, 0, 0));
  EXPECT_THAT(v_scale, ElementsAre(9, 0));

  slot = 2;
  EXPECT_EQ(onepass_write_cache(&update, &slots, nullptr), ONEPASS_INVALID_ARGUMENT);
  EXPECT_THAT(onepass_last_error(), HasSubstr("slots[0] (2)"));
}

TEST(CacheCApi, AppendsAndTurns) {
  std::array<float, 2> token{1, 2};
  std::array<float, 4> k_cache{};
  std::array<float, 4> v_cache{};
  std::array<float, 2> turned{};
  std::array<float, 2> cos{1, 0};
  std::array<float, 2> sin{0, 1};
  int length = 1;
  int new_length = 0;
  const onepass_tensor tokens = dense(token.data(), DType::kFloat32, {1, 1, 1, 2});
  onepass_append_problem problem{
      .update = {.k = tokens,
                 .v = tokens,
                 .k_cache = dense(k_cache.data(), DType::kFloat32, {1, 2, 1, 2}),
                 .v_cache = dense(v_cache.data(), DType::kFloat32, {1, 2, 1, 2})},
      .cache_seqlens = dense(&length, DType::kInt32, {1}),
      .seqused_k = dense(&new_length, DType::kInt32, {1}),
      .rotary_cos = dense(cos.data(), DType::kFloat32, {2, 1}),
      .rotary_sin = dense(sin.data(), DType::kFloat32, {2, 1}),
      .q = tokens,
      .turned_q = dense(turned.data(), DType::kFloat32, {1, 1, 1, 2})};

  ASSERT_EQ(onepass_append(&problem, nullptr), ONEPASS_OK) << onepass_last_error();
  EXPECT_THAT(k_cache, ElementsAre(0, 0, -2, 1));
  EXPECT_THAT(v_cache, ElementsAre(0, 0, 1, 2));
  EXPECT_THAT(turned, ElementsAre(-2, 1));
  EXPECT_EQ(new_length, 2);

  problem.seqused_k = problem.cache_seqlens;
  EXPECT_EQ(onepass_append(&problem, nullptr), ONEPASS_INVALID_ARGUMENT);
  EXPECT_THAT(onepass_last_error(), HasSubstr("seqused_k must not share memory"));
}

TEST(CacheCApi, MergesInPlace) {
  std::array<float, 2> outs{8, 4};
  std::array<float, 2> lses{0, std::log(3.0F)};
  const auto part = [&](int index) {
    return onepass_result{.out = dense(&outs[index], DType::kFloat32, {1, 1, 1}),
                          .lse = dense(&lses[index], DType::kFloat32, {1, 1})};
  };
  const std::array parts{part(0), part(1)};
  ASSERT_EQ(onepass_merge(parts.data(), parts.size(), parts.data(), nullptr), ONEPASS_OK);
  EXPECT_THAT(outs, ElementsAre(FloatEq(5), 4));
  EXPECT_FLOAT_EQ(lses[0], std::log(4.0F));
}

TEST(CacheCApi, RefusesNullPointers) {
  EXPECT_EQ(onepass_write_cache(nullptr, nullptr, nullptr), ONEPASS_INVALID_ARGUMENT);
  EXPECT_EQ(onepass_append(nullptr, nullptr), ONEPASS_INVALID_ARGUMENT);
  EXPECT_EQ(onepass_merge(nullptr, 2, nullptr, nullptr), ONEPASS_INVALID_ARGUMENT);
  EXPECT_THAT(onepass_last_error(), HasSubstr("parts must not be NULL"));
}

}  // namespace
}  // namespace onepass
