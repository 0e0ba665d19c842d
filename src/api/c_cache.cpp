// The C API of cache.h.
#include <optional>
#include <span>
#include <vector>

#include "api/c_bridge.hpp"
#include "core/errors.hpp"
#include "onepass/cache.h"
#include "onepass/cache.hpp"

namespace onepass {
namespace {

CacheUpdate update_from(const onepass_cache_update& update) {
  return {.k = tensor_from(update.k),
          .v = tensor_from(update.v),
          .k_cache = tensor_from(update.k_cache),
          .v_cache = tensor_from(update.v_cache),
          .k_descale = optional_from(update.k_descale),
          .v_descale = optional_from(update.v_descale),
          .k_scale = optional_from(update.k_scale),
          .v_scale = optional_from(update.v_scale)};
}

AppendProblem append_from(const onepass_append_problem& problem) {
  return {.update = update_from(problem.update),
          .cache_seqlens = tensor_from(problem.cache_seqlens),
          .seqused_k = tensor_from(problem.seqused_k),
          .cu_seqlens = optional_from(problem.cu_seqlens),
          .page_table = optional_from(problem.page_table),
          .batch_indices = optional_from(problem.batch_indices),
          .rotary = {.cos = optional_from(problem.rotary_cos),
                     .sin = optional_from(problem.rotary_sin),
                     .interleaved = problem.rotary_interleaved,
                     .fixed_queries = problem.rotary_fixed_queries,
                     .positions = optional_from(problem.rotary_positions)},
          .q = optional_from(problem.q),
          .turned_q = optional_from(problem.turned_q),
          .cu_seqlens_q = optional_from(problem.cu_seqlens_q),
          .world_size = problem.world_size == 0 ? 1 : problem.world_size,
          .rank = problem.rank};
}

AttentionResult result_from(const onepass_result& result) {
  return {.out = tensor_from(result.out), .lse = tensor_from(result.lse)};
}

template <typename Struct>
const Struct& required(const char* name, const Struct* pointer) {
  if (pointer == nullptr) fail(ErrorCode::kInvalidArgument, name, " must not be NULL");
  return *pointer;
}

}  // namespace
}  // namespace onepass

onepass_status onepass_write_cache(const onepass_cache_update* update, const onepass_tensor* slots,
                                   const onepass_execution* execution) {
  return onepass::status_of([&] {
    onepass::write_cache({.update = onepass::update_from(onepass::required("update", update)),
                          .slots = onepass::tensor_from(onepass::required("slots", slots))},
                         onepass::execution_from(execution));
  });
}

onepass_status onepass_append(const onepass_append_problem* problem,
                              const onepass_execution* execution) {
  return onepass::status_of([&] {
    onepass::append(onepass::append_from(onepass::required("problem", problem)),
                    onepass::execution_from(execution));
  });
}

onepass_status onepass_merge(const onepass_result* parts, size_t count,
                             const onepass_result* merged, const onepass_execution* execution) {
  return onepass::status_of([&] {
    std::vector<onepass::AttentionResult> results;
    for (const onepass_result& part : std::span(&onepass::required("parts", parts), count)) {
      results.push_back(onepass::result_from(part));
    }
    onepass::merge(results, onepass::result_from(onepass::required("merged", merged)),
                   onepass::execution_from(execution));
  });
}
