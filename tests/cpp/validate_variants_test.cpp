// The rules for mask patterns, bias, dropout and functions.
#include <array>
#include <cmath>
#include <variant>

#include "conformance/functions.hpp"
#include "conformance/patterns.hpp"
#include "refusals.hpp"

namespace onepass::conformance {
namespace {

/// q is (2, 70, 4, 8) and k is (2, 200, 4, 8).
Case with(const Variant& variant) {
  return {.queries = dense(2, 70), .keys = dense(2, 200), .head_dim = 8, .variant = variant};
}

template <typename Kind>
Kind& the(Problem& problem) {
  return std::get<Kind>(problem.mask.pattern);
}

int* integers(const Tensor& tensor) { return static_cast<int*>(tensor.data); }

// NOLINTBEGIN(bugprone-unchecked-optional-access): the cases have these tensors.
TEST(VariantValidation, RefusesAMaskThatDoesNotBroadcast) {
  expect_refused(
      with({boolean("bhqk")}),
      {
          {"mask must be bool", [](Problem& p) { the<BooleanMask>(p).keep.dtype = DType::kInt8; }},
          {"its batch (3) must be 1 or 2",
           [](Problem& p) { the<BooleanMask>(p).keep.shape[0] = 3; }},
          {"its heads (3) must divide q's 4",
           [](Problem& p) { the<BooleanMask>(p).keep.shape[1] = 3; }},
          {"its queries (69) must be 1 or 70",
           [](Problem& p) { the<BooleanMask>(p).keep.shape[2] = 69; }},
          {"its blocks of keys (200) must be 1 or 4",
           [](Problem& p) { the<BooleanMask>(p).block.keys = 64; }},
          {"block (0, 1) must be from 1",
           [](Problem& p) { the<BooleanMask>(p).block.queries = 0; }},
          {"mask is on cuda:0",
           [](Problem& p) { the<BooleanMask>(p).keep.device.kind = DeviceKind::kCuda; }},
          {"out must not share memory with mask",
           [](Problem& p) { the<BooleanMask>(p).keep.data = p.out.data; }},
      });
  Case ragged = with({boolean("bhqk")});
  ragged.keys = packed({200, 9});
  expect_refused(ragged, {{"its keys (199) must be 1 or at least 200",
                           [](Problem& p) { the<BooleanMask>(p).keep.shape[3] = 199; }}});
}

TEST(VariantValidation, RefusesListsOutOfRange) {
  expect_refused(with({block_lists({64, 64}, true)}),
                 {
                     {"block_counts[0, 0, 0] (6) must be from 0 to 5",
                      [](Problem& p) { *integers(the<BlockLists>(p).blocks.counts) = 6; }},
                     {"full_indices[0, 0, 0, 0] (4) must be from 0 to 3",
                      [](Problem& p) {
                        *integers(the<BlockLists>(p).more_blocks->counts) = 1;
                        *integers(the<BlockLists>(p).more_blocks->indices) = 4;
                      }},
                     {"block_indices must have block_counts's shape",
                      [](Problem& p) { the<BlockLists>(p).blocks.indices.shape[1] = 2; }},
                     {"its blocks of queries (2) must be 1 or 3",
                      [](Problem& p) { the<BlockLists>(p).block.queries = 32; }},
                 });
  expect_refused(with({blocks_and_columns()}),
                 {{"column_indices[0, 0, 0, 0] (200) must be from 0 to 199", [](Problem& p) {
                     *integers(the<BlocksAndColumns>(p).columns.counts) = 1;
                     *integers(the<BlocksAndColumns>(p).columns.indices) = 200;
                   }}});
}

TEST(VariantValidation, RefusesOtherWrongPatterns) {
  expect_refused(
      with({documents(50, true)}),
      {
          {"ids must be int32 or int64",
           [](Problem& p) { the<Documents>(p).ids.dtype = DType::kFloat32; }},
          {"query_ids of shape (7)", [](Problem& p) { the<Documents>(p).query_ids->shape[0] = 7; }},
      });
  expect_refused(with({prefix_lm({5})}), {{"lengths must be (batch)",
                                           [](Problem& p) { the<PrefixLm>(p).lengths.rank = 2; }}});
  expect_refused(with({tree()}), {{"parents[0, 3] (3) must be an earlier node",
                                   [](Problem& p) { integers(the<Tree>(p).parents)[3] = 3; }}});
  expect_refused(
      with({intervals("1")}),
      {{"end must have begin's shape", [](Problem& p) { the<Intervals>(p).end->shape[0] = 1; }}});
}

TEST(VariantValidation, RefusesWrongTiles) {
  Case description = with({.pattern = tree(), .garbage_tiles = true});
  expect_refused(
      description,
      {
          {"tiles must have shape", [](Problem& p) { --p.mask.tiles->shape[0]; }},
          {"tiles must be int32", [](Problem& p) { p.mask.tiles->dtype = DType::kFloat32; }},
          {"tiles must be dense", [](Problem& p) { p.mask.tiles->strides[0] = 2; }},
          {"must be a multiple of 16 bytes",
           [](Problem& p) { p.mask.tiles->data = integers(*p.mask.tiles) + 1; }},
          {"tiles need the pattern", [](Problem& p) { p.mask.pattern = {}; }},
      });
}

TEST(VariantValidation, RefusesAWrongBiasOrDropout) {
  expect_refused(
      with({.bias = bias(DType::kFloat32), .dropout = 0.5F}),
      {
          {"bias must be float32, float16 or bfloat16",
           [](Problem& p) { p.bias->dtype = DType::kInt32; }},
          {"its heads (2) must be 1 or q's 4", [](Problem& p) { p.bias->shape[1] = 2; }},
          {"dropout (-0.5) must be from 0 to 1", [](Problem& p) { p.dropout.rate = -0.5F; }},
          {"dropout (nan) must be", [](Problem& p) { p.dropout.rate = NAN; }},
          {"dropout needs a seed", [](Problem& p) { p.dropout.seed.reset(); }},
          {"seed must have shape (1)", [](Problem& p) { p.dropout.seed->shape[0] = 2; }},
      });
  expect_refused(dealt(with({.dropout = 0.5F}), 2, 0),
                 {{"a world_size above 1 cannot go with", [](Problem&) {}}});
}
// NOLINTEND(bugprone-unchecked-optional-access)

void give_tensors(Problem& problem, const std::vector<std::string_view>& names) {
  static std::vector<NamedTensor> tensors;
  tensors.clear();
  for (const std::string_view name : names) tensors.push_back({name, problem.q});
  problem.score_function.tensors = tensors;
}

TEST(VariantValidation, RefusesWrongFunctions) {
  expect_refused(with({.score_function = {kSquash.text}}),
                 {
                     {"mask_function needs a body",
                      [](Problem& p) { p.mask.function.derivative = "return 1;"; }},
                     {"mask_function takes no derivative",
                      [](Problem& p) { p.mask.function = {"return 1;", "return 0;"}; }},
                     {"may have at most 8",
                      [](Problem& p) { give_tensors(p, std::vector<std::string_view>(9, "a")); }},
                     {"\"key\" needs a C++ name", [](Problem& p) { give_tensors(p, {"key"}); }},
                     {"\"a;\" needs a C++ name", [](Problem& p) { give_tensors(p, {"a;"}); }},
                     {"\"2a\" needs a C++ name", [](Problem& p) { give_tensors(p, {"2a"}); }},
                     {"\"a\" needs a C++ name", [](Problem& p) { give_tensors(p, {"a", "a"}); }},
                 });
}

}  // namespace
}  // namespace onepass::conformance
