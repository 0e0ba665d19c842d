/* The C API for writing caches and merging results. It mirrors cache.hpp, which defines each
 * field's meaning. All zeros are the defaults, and execution may be NULL. */
#ifndef ONEPASS_CACHE_H
#define ONEPASS_CACHE_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "onepass/onepass.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct onepass_cache_update {
  onepass_tensor k;
  onepass_tensor v;
  onepass_tensor k_cache;
  onepass_tensor v_cache;

  /* These tensors are optional. */
  onepass_tensor k_descale;
  onepass_tensor v_descale;
  onepass_tensor k_scale;
  onepass_tensor v_scale;
} onepass_cache_update;

typedef struct onepass_append_problem {
  onepass_cache_update update;
  onepass_tensor cache_seqlens;
  onepass_tensor seqused_k;

  /* These tensors are optional. */
  onepass_tensor cu_seqlens;
  onepass_tensor page_table;
  onepass_tensor batch_indices;
  onepass_tensor rotary_cos;
  onepass_tensor rotary_sin;
  onepass_tensor rotary_positions;
  onepass_tensor q;
  onepass_tensor turned_q;
  onepass_tensor cu_seqlens_q;

  bool rotary_interleaved;
  bool rotary_fixed_queries;
  int64_t world_size; /* 0 means 1. */
  int64_t rank;
} onepass_append_problem;

typedef struct onepass_result {
  onepass_tensor out;
  onepass_tensor lse;
} onepass_result;

onepass_status onepass_write_cache(const onepass_cache_update* update, const onepass_tensor* slots,
                                   const onepass_execution* execution);

onepass_status onepass_append(const onepass_append_problem* problem,
                              const onepass_execution* execution);

onepass_status onepass_merge(const onepass_result* parts, size_t count,
                             const onepass_result* merged, const onepass_execution* execution);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* ONEPASS_CACHE_H */
