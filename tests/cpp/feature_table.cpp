#include "feature_table.hpp"

#include <algorithm>
#include <fstream>
#include <functional>
#include <map>
#include <sstream>

#include "conformance/fixture.hpp"
#include "conformance/functions.hpp"
#include "conformance/patterns.hpp"
#include "core/errors.hpp"
#include "onepass/cache.hpp"

namespace onepass {
namespace {

using conformance::cached, conformance::Case, conformance::Fixture, conformance::packed;
using enum DType;

/// Makes one call, which throws `kUnsupported` if the device refuses it.
using Probe = std::function<void(Device, Execution)>;

void place(const std::vector<Tensor*>& tensors, Device device) {
  for (Tensor* tensor : tensors) tensor->device = device;
}

Probe attend(const Case& description) {
  return [description](Device device, Execution execution) {
    Fixture fixture(description);
    place(Fixture::tensors_of(fixture.problem), device);
    if (fixture.planning) {
      place(Fixture::tensors_of(*fixture.planning), device);
      make_plan(*fixture.planning, execution);
    }
    if (fixture.backward) place(Fixture::tensors_of(*fixture.backward), device);
    std::vector<std::byte> workspace(fixture.backward ? backward_workspace_bytes(*fixture.backward)
                                                      : workspace_bytes(fixture.problem));
    if (device.kind == DeviceKind::kVulkan) return;  // That was its last chance to refuse.
    execution.workspace = workspace;
    if (fixture.backward) return attention_backward(*fixture.backward, execution);
    attention(fixture.problem, execution);
  };
}

void write_a_token(Device device, Execution execution) {
  const Case tokens{.queries = packed({1})};
  const Case pages;
  const Fixture from(tokens);
  const Fixture to(pages);
  int slot = 0;
  WriteProblem problem{.update = {from.problem.k, from.problem.v, to.problem.k, to.problem.v},
                       .slots = {&slot, kInt32, device, 1, {1}, {1}}};
  CacheUpdate& update = problem.update;
  place({&update.k, &update.v, &update.k_cache, &update.v_cache}, device);
  write_cache(problem, execution);
}

void merge_a_result(Device device, Execution execution) {
  const Case description;
  const Fixture fixture(description);
  AttentionResult result{fixture.problem.out, fixture.problem.lse.value_or(Tensor{})};
  place({&result.out, &result.lse}, device);
  merge({&result, 1}, result, execution);
}

using Features = std::map<std::string, std::vector<Probe>>;

Features features_of_training() {
  const auto bias = conformance::bias(kBFloat16);
  const auto documents = conformance::documents(50);
  const conformance::Backward backward;
  return {
      {"bfloat16 and float16, with head sizes to 512",
       {attend({}), attend({.dtype = kFloat16}), attend({.head_dim = 1}),
        attend({.head_dim = 512})}},
      {"float32", {attend({.dtype = kFloat32})}},
      {"Packed and padded batches, and grouped heads",
       {attend({.queries = packed({9, 70}), .kv_heads = 2}),
        attend({.queries = conformance::padded({9, 70})})}},
      {"Causal, windowed and chunked masks",
       {attend({.mask = {.causal = true, .window_left = 9, .chunk = 32}})}},
      {"Softcap, ALiBi, sinks and LSE",
       {attend({.softcap = 5, .alibi = conformance::Slopes::kPerHead, .sinks = {1}})}},
      {"Bias", {attend({.variant = {.bias = bias}})}},
      {"Boolean and sparse masks",
       {attend({.variant = {.pattern = conformance::boolean("bhqk")}}),
        attend({.variant = {.pattern = documents}})}},
      {"Dropout", {attend({.variant = {.dropout = 0.5}})}},
      {"Your own mask and score functions",
       {attend({.variant = {.mask_function = {conformance::kStripes.text}}}),
        attend({.variant = {.score_function = {conformance::kSquash.text}}})}},
      {"Gradients",
       {attend({.head_dim = 256, .sinks = {1}, .backward = backward}),
        attend({.backward = backward,
                .variant = {.pattern = documents, .bias = bias, .dropout = 0.5}})}},
  };
}

Features features_of_serving() {
  const auto over = [](const conformance::Cache& cache, Case description = {}) {
    description.keys = cached({200, 300});
    description.cache = cache;
    return attend(description);
  };
  const conformance::Cache pages{.page_size = 16};
  const conformance::Cache float8_queries{.dtype = kFloat8, .float8_queries = true};
  const conformance::Cache mixed{.dtype = kQ8_0, .value_dtype = kQ4_0};
  const conformance::Variant dropout{.dropout = 0.5};
  return {
      {"Dropout with `qv`, a head size above 256, or a cache that is misaligned or narrower than q",
       {over({}, {.latent = true, .variant = dropout}),
        over({}, {.head_dim = 264, .variant = dropout}),
        over(pages, {.k_layout = {.offset = 1}, .variant = dropout}),
        over({.dtype = kInt8}, {.variant = dropout})}},
      {"Paged and contiguous caches",
       {over(pages), over({.batch_indices = true, .left_padding = {3}})}},
      {"Plans", {over(pages, {.plan = conformance::Planning::kFresh})}},
      {"float8, int8 and int4 caches",
       {over({.dtype = kFloat8}), over({.dtype = kInt8}), over({.dtype = kInt4Pair})}},
      {"Latent attention", {over(pages, {.value_dim = 512, .latent = true})}},
      {"Those narrow caches with `qv` or a head size above 256",
       {over({.dtype = kFloat8}, {.latent = true}), over({.dtype = kInt8}, {.head_dim = 264})}},
      {"Keys interleaved across ranks",
       {attend(conformance::dealt({.keys = cached({200, 300})}, 2, 1))}},
      {"Batch invariance", {over(pages, {.queries = packed({9, 70}), .batch_invariant = true})}},
      {"Writing caches, and merging", {write_a_token, merge_a_result}},
      {"float8 queries", {over(float8_queries)}},
      {"float8 queries with `qv`", {over(float8_queries, {.latent = true})}},
      {"The fast mode", {attend({.quantize = true})}},
      {"ggml's blocks, k and v of different types, and `max_bias`",
       {over({.dtype = kQ8_0}), over(mixed),
        attend({.variant = {.bias = conformance::bias(kFloat16), .max_bias = 8}})}},
      {"`qv` with k and v of different types", {over(mixed, {.latent = true})}},
  };
}

/// Why the device refuses the probe, or nothing if it serves it.
std::string refusal_of(const Probe& probe, Device device, const Execution& execution) {
  try {
    probe(device, execution);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kUnsupported) return error.what();
    // A call that asks for its kernel has been accepted.
    if (!std::string_view(error.what()).starts_with("ONEPASS_NO_COMPILE is set")) throw;
  }
  return {};
}

/// Of a Markdown row. A cell that is a link gives its text.
std::vector<std::string> cells_of(const std::string& row) {
  std::vector<std::string> cells;
  std::istringstream text(row.substr(1));
  for (std::string cell; std::getline(text, cell, '|');) {
    cell = cell.substr(1, cell.size() - 2);
    cells.push_back(cell.starts_with('[') ? cell.substr(1, cell.find(']') - 1) : cell);
  }
  return cells;
}

/// Each feature's cell in one column of the page's first table.
std::map<std::string, std::string> documented(const std::string& column) {
  std::ifstream page(ONEPASS_FEATURE_PAGE);
  std::string line;
  while (std::getline(page, line) && !line.starts_with("| Feature |")) continue;
  const std::vector<std::string> header = cells_of(line);
  const auto index = std::ranges::find(header, column) - header.begin();
  std::map<std::string, std::string> claims;
  std::getline(page, line);  // The rule under the header.
  while (std::getline(page, line) && line.starts_with('|')) {
    const std::vector<std::string> cells = cells_of(line);
    claims[cells.at(0)] = cells.at(index);
  }
  return claims;
}

}  // namespace

std::vector<std::string> untrue_cells(const std::string& column, Device device,
                                      const Execution& execution) {
  Features features = features_of_training();
  features.merge(features_of_serving());
  std::vector<std::string> faults;
  for (const auto& [feature, claim] : documented(column)) {
    const auto probes = features.extract(feature);
    if (!probes) {
      faults.push_back(feature + " has no probe");
      continue;
    }
    for (const Probe& probe : probes.mapped()) {
      const std::string refusal = refusal_of(probe, device, execution);
      if (claim.starts_with(refusal.empty() ? "Yes" : "No")) continue;
      faults.push_back(concat(feature, refusal.empty() ? " is served" : " is refused: ", refusal));
    }
  }
  for (const auto& [feature, probes] : features) faults.push_back(feature + " has no row");
  return faults;
}

}  // namespace onepass
