// The entry points of this folder.
#pragma once

#include "cpu/instruction_sets.hpp"
#include "cpu/kernel/backward.hpp"
#include "cpu/kernel/bias_gradient.hpp"
#include "cpu/kernel/tile.hpp"

namespace onepass::cpu::ONEPASS_ISA {

constexpr Kernels kKernels{.forward = forward,
                           .backward = {.lanes = kLanes,
                                        .prepare_queries = prepare_queries,
                                        .visit_keys = visit_keys,
                                        .finish_queries = finish_queries,
                                        .sum_bias_gradient = sum_bias_gradient}};

}  // namespace onepass::cpu::ONEPASS_ISA
