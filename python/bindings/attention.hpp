// The arguments of `onepass.attention` and its kin, as problems.
#pragma once

#include <nanobind/nanobind.h>

namespace onepass::python {

/// Adds `attention`, `attention_backward`, `plan`, `mask_tiles` and `plan_words`.
void bind_attention(nanobind::module_& module);

}  // namespace onepass::python
