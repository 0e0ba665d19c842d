// The arguments of `onepass.write_cache`, `append` and `merge`, as the library's problems.
#pragma once

#include <nanobind/nanobind.h>

namespace onepass::python {

void bind_cache(nanobind::module_& module);

}  // namespace onepass::python
