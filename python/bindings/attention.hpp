// The arguments of `onepass.attention`, as a `Problem`.
#pragma once

#include <nanobind/nanobind.h>

#include "framework.hpp"

namespace onepass::python {

/// Takes plain handles, so that an argument of the wrong type gets an error that names it.
nb::object attention(const Framework& framework, nb::handle q, nb::handle k, nb::handle v,
                     nb::handle causal, nb::handle align, nb::handle window, nb::handle chunk,
                     nb::handle scale, nb::handle softcap, nb::handle alibi_slopes,
                     nb::handle sinks, nb::handle cu_seqlens_q, nb::handle cu_seqlens_k,
                     nb::handle seqused_q, nb::handle seqused_k, nb::handle out,
                     nb::handle return_lse);

/// `_native.pyi` lists what the tuples hold.
nb::tuple attention_backward(const Framework& framework, const nb::tuple& inputs,
                             const nb::tuple& lengths, const nb::tuple& settings,
                             const nb::tuple& gradients);

}  // namespace onepass::python
