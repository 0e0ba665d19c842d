// The mask pattern, bias, dropout and functions of a call, as parts of its problem.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <list>
#include <string>
#include <vector>

#include "framework.hpp"
#include "onepass/problem.hpp"

namespace onepass::python {

/// Holds what the problem's functions point to, so it must outlive the problem's use.
class Variant {
 public:
  /// `given` is a `Variant` of `_variants.py`.
  void add(Arrays& arrays, const nb::tuple& given, Problem& problem);

  [[nodiscard]] nb::handle bias() const { return bias_; }

 private:
  /// Takes one of `tensors` for each word of `names`, after those that were taken before.
  Function function_of(Arrays& arrays, nb::handle body, nb::handle names, const nb::tuple& tensors);

  nb::handle bias_;
  std::list<std::string> names_;
  std::vector<NamedTensor> tensors_;
};

}  // namespace onepass::python
