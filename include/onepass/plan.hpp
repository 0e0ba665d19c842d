// A plan holds what the layers of a step would each work out again: how the keys are dealt to the
// GPU's blocks, and which prompts the sequences of a paged batch share.
#pragma once

#include <cstdint>

#include "onepass/attention.hpp"
#include "onepass/problem.hpp"

namespace onepass {

/// The length of `Problem::plan`, for this many sequences.
std::int64_t plan_words(std::int64_t batch);

/// Fills `*problem.plan` on its device. It never waits for the GPU and can be captured in a graph.
/// It reads only the lengths and the page table, so the other tensors need only have the shapes and
/// types of the step's. A layer of another shape or mask may use the plan too, and then gains only
/// from the shared prompts. Make the plan again whenever the lengths or the pages change.
void make_plan(const Problem& problem, const Execution& execution = {});

}  // namespace onepass
