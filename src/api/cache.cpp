#include "onepass/cache.hpp"

#include "api/dispatch.hpp"
#include "core/cache_call.hpp"

namespace onepass {

void write_cache(const WriteProblem& problem, const Execution& execution) {
  const Device device = problem.update.k.device;
  backend_of(device.kind).write_cache(device.index, validate(problem), execution);
}

void append(const AppendProblem& problem, const Execution& execution) {
  const Device device = problem.update.k.device;
  backend_of(device.kind).write_cache(device.index, validate(problem), execution);
}

void merge(std::span<const AttentionResult> parts, const AttentionResult& merged,
           const Execution& execution) {
  const Device device = merged.out.device;
  backend_of(device.kind).merge(device.index, validate(parts, merged), execution);
}

}  // namespace onepass
