// A plan holds what the layers of a step would each work out again: how the keys are dealt to the
// GPU's blocks, and which prompts the sequences of a paged batch share. A mask's tiles are
// shared between layers in the same way.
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

/// The length of `Mask::tiles`, which it ignores. It is about `queries * keys / 100,000` for each
/// sequence and head that the mask tells apart, and a bit more for each entry of a `BooleanMask`.
std::int64_t mask_tile_words(const Problem& problem);

/// Fills `*problem.mask.tiles`: which tiles the pattern and the function hide, which they show
/// whole, and the order that balances them. Like `make_plan`, it reads no q, k or v. Layers may
/// differ in head sizes, windows and score options, and still share it.
void make_mask_tiles(const Problem& problem, const Execution& execution = {});

}  // namespace onepass
