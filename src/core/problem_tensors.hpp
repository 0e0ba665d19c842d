// For code that moves a problem from one memory to another.
#pragma once

#include <optional>
#include <vector>

#include "onepass/problem.hpp"

namespace onepass {

/// All but those of the mask's pattern and of functions.
inline std::vector<Tensor*> tensors_of(Problem& problem) {
  CacheLayout& cache = problem.cache;
  Quantization& scales = problem.quantization;
  std::vector<Tensor*> tensors{&problem.q, &problem.k, &problem.v, &problem.out};
  for (std::optional<Tensor>* optional :
       {&problem.lse,          &problem.cu_seqlens_q,
        &problem.cu_seqlens_k, &problem.seqused_q,
        &problem.seqused_k,    &cache.page_table,
        &cache.batch_indices,  &cache.left_padding,
        &scales.q_descale,     &scales.k_descale,
        &scales.v_descale,     &scales.k_scale,
        &scales.v_scale,       &problem.interleave.total_seqused_k,
        &problem.qv,           &problem.alibi_slopes,
        &problem.sinks,        &problem.bias,
        &problem.plan,         &problem.mask.tiles,
        &problem.dropout.seed}) {
    if (*optional) tensors.push_back(&**optional);
  }
  return tensors;
}

}  // namespace onepass
