// The part of a `Fixture` that only the backward pass has.
#include <cmath>

#include "conformance/fixture.hpp"
#include "conformance/reference.hpp"
#include "conformance/reference_gradients.hpp"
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
  return tensors;
}

void Fixture::add_gradients(const Backward& description) {
  const Layout& layout = description.gradient_layout;
  BackwardProblem gradients{
      .forward = problem,
      .dout = rows("dout", case_.queries, case_.heads, case_.value_dim, description.dout_layout),
      .dq = rows("dq", case_.queries, case_.heads, case_.head_dim, layout),
      .dk = rows("dk", case_.keys, case_.kv_heads, case_.head_dim, layout),
      .dv = rows("dv", case_.keys, case_.kv_heads, case_.value_dim, layout)};
  if (description.dlse) gradients.dlse = row_numbers("dlse");
  if (problem.sinks) gradients.dsinks = vector("dsinks", DType::kFloat32, case_.heads);
  fill(gradients.dout, case_.queries, description.dout);
  if (!case_.bad_lengths) fill_forward_results(gradients, description.merged);
  backward = gradients;
}

/// The reference supplies out and lse, so that no case depends on a back end's forward pass.
void Fixture::fill_forward_results(const BackwardProblem& gradients, bool merged) {
  for (Index sequence = 0; sequence < sequences_of(problem); ++sequence) {
    for (Index kv_head = 0; kv_head < case_.kv_heads; ++kv_head) {
      PlainAttention<Float64> reference(problem, sequence, kv_head, {});
      const Index group = case_.heads / case_.kv_heads;
      for (Index index = 0; index < reference.queries().length * group; ++index) {
        const Index head = kv_head * group + index % group;
        const Place place = reference.queries().place(index / group, head);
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
