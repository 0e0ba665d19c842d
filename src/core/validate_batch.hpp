// The rules for the arguments that cut tensors into sequences: lengths, indices and pages.
#pragma once

#include "core/argument.hpp"
#include "core/portable/batch.hpp"
#include "core/portable/visibility.hpp"
#include "onepass/problem.hpp"

namespace onepass {

/// On the CPU, this also checks every length and index, and every page that a query sees.
Batch validate_batch(const Problem& problem, const Inputs& input, const Argument& q,
                     const Argument& k, const Visibility& visibility);

}  // namespace onepass
