// The part of a `Fixture` that only the backward pass has.
#include <cmath>

#include "conformance/fixture.hpp"
#include "conformance/reference.hpp"
#include "core/elements.hpp"

namespace onepass::conformance {
namespace {

using Row = PlainAttention<Float64>::Row;

/// Changes out and LSE as merging them with those of other keys would.
void merge_with_other_keys(std::vector<double>& out, double& lse, Random& random) {
  const double other_lse = (std::isfinite(lse) ? lse : 0) + 2 * random.normal();
  const double own_weight = std::exp(lse - other_lse);
  for (double& element : out) element = (element * own_weight + random.normal()) / (own_weight + 1);
  lse = other_lse + std::log1p(own_weight);
}

void write_number(const std::optional<Tensor>& numbers, Place place, double value) {
  if (!numbers) return;
  write_float(numbers->data, numbers->dtype, lse_offset_of(*numbers, place),
              static_cast<float>(value));
}

}  // namespace

std::vector<Tensor*> Fixture::tensors_of(BackwardProblem& problem) {
  std::vector<Tensor*> tensors = tensors_of(problem.forward);
  tensors.insert(tensors.end(), {&problem.dout, &problem.dq, &problem.dk, &problem.dv});
  if (problem.dlse) tensors.push_back(&*problem.dlse);
  if (problem.dsinks) tensors.push_back(&*problem.dsinks);
  if (problem.dbias) tensors.push_back(&*problem.dbias);
  return tensors;
}

void Fixture::add_gradients(const Backward& description) {
  const Layout& layout = description.gradient_layout;
  const auto like_q = [&](const char* name, int dims, const Layout& lying) {
    return rows(name, case_.dtype, case_.queries, case_.heads, dims, lying);
  };
  const auto like_k = [&](const char* name, int dims) {
    return rows(name, case_.dtype, case_.keys, case_.kv_heads, dims, layout);
  };
  BackwardProblem gradients{.dout = like_q("dout", case_.value_dim, description.dout_layout),
                            .dq = like_q("dq", case_.head_dim, layout),
                            .dk = like_k("dk", case_.head_dim),
                            .dv = like_k("dv", case_.value_dim)};
  if (description.dlse) gradients.dlse = row_numbers("dlse");
  if (!case_.sinks.empty()) gradients.dsinks = vector("dsinks", DType::kFloat32, case_.heads);
  backward = gradients;
}

/// The reference supplies out and lse, so that no case depends on a back end's forward pass.
void Fixture::complete_backward(BackwardProblem& gradients, bool merged) {
  gradients.forward = problem;
  if (case_.has_bad_indices()) return;
  for (Index sequence = 0; sequence < sequences_of(problem); ++sequence) {
    for (Index kv_head = 0; kv_head < case_.kv_heads; ++kv_head) {
      const Operands operands(problem, sequence, kv_head);
      PlainAttention<Float64> reference(operands, {});
      const Index group = case_.heads / case_.kv_heads;
      for (Index index = 0; index < operands.queries().length * group; ++index) {
        const Index head = kv_head * group + index % group;
        const Place place = operands.queries().place(index / group, head);
        const Row& row = reference.attend(index / group, head);
        std::vector<double> out = row.out;
        double lse = row.lse;
        if (merged) merge_with_other_keys(out, lse, random_);
        for (Index dim = 0; dim < case_.value_dim; ++dim) {
          write_float(problem.out.data, case_.dtype, offset_of(problem.out, place, dim),
                      static_cast<float>(out[dim]));
        }
        write_number(problem.lse, place, lse);
        write_number(gradients.dlse, place, 4 * random_.normal());
      }
    }
  }
}

}  // namespace onepass::conformance
