// The arguments of `onepass.attention` and `onepass.plan`, as problems.
#pragma once

#include <nanobind/nanobind.h>

#include "framework.hpp"

namespace onepass::python {

// These take plain handles, so that an argument of the wrong type gets an error that names it.

/// `_native.pyi` lists what the two tuples hold.
nb::object attention(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
                     nb::handle qv, nb::handle alibi_slopes, nb::handle sinks,
                     const nb::tuple& metadata, const nb::tuple& settings, nb::handle variant,
                     nb::handle out, nb::handle return_lse);

nb::object plan(const Framework& framework, nb::handle q, nb::handle k, nb::handle v, nb::handle qv,
                nb::handle alibi_slopes, nb::handle sinks, const nb::tuple& metadata,
                const nb::tuple& settings, nb::handle out);

/// Fills the variant's tiles, or new ones if it has none, and returns them.
nb::object mask_tiles(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
                      nb::handle qv, const nb::tuple& metadata, const nb::tuple& settings,
                      nb::handle variant);

/// `_native.pyi` lists what the tuples hold.
nb::tuple attention_backward(const Framework& framework, const nb::tuple& inputs,
                             const nb::tuple& lengths, const nb::tuple& settings,
                             nb::handle variant, const nb::tuple& gradients);

}  // namespace onepass::python
