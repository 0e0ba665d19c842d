/* The C API, in C99. It mirrors problem.hpp, masks.hpp, attention.hpp and plan.hpp, which define
 * each field's meaning. Every function is safe to call from many threads. */
#ifndef ONEPASS_ONEPASS_H
#define ONEPASS_ONEPASS_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size): this is C. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum onepass_status {
  ONEPASS_OK = 0,
  ONEPASS_INVALID_ARGUMENT = 1, /* The call breaks a rule. Nothing was written. */
  ONEPASS_UNSUPPORTED = 2,      /* This device cannot serve the call. Nothing was written. */
  ONEPASS_UNAVAILABLE = 3,      /* A driver or library is missing. */
  ONEPASS_INTERNAL = 4          /* The driver or the kernel compiler failed, or memory ran out. */
} onepass_status;

enum {
  ONEPASS_FLOAT32,
  ONEPASS_FLOAT16,
  ONEPASS_BFLOAT16,
  ONEPASS_INT32,
  ONEPASS_INT64,
  ONEPASS_FLOAT8,
  ONEPASS_INT8,
  ONEPASS_INT4_PAIR,
  ONEPASS_BOOL,
  ONEPASS_Q8_0,
  ONEPASS_Q4_0,
  ONEPASS_Q4_1,
  ONEPASS_Q5_0,
  ONEPASS_Q5_1,
  ONEPASS_IQ4_NL
};
enum { ONEPASS_CPU, ONEPASS_CUDA };
enum { ONEPASS_BOTTOM_RIGHT, ONEPASS_TOP_LEFT };

/* A view of the caller's memory. An optional tensor is absent if it has no data and rank 0. */
typedef struct onepass_tensor {
  void* data;
  int32_t dtype;       /* ONEPASS_FLOAT32, ... */
  int32_t device_kind; /* ONEPASS_CPU or ONEPASS_CUDA */
  int32_t device_index;
  int32_t rank;
  int64_t shape[4];
  int64_t strides[4]; /* In elements. */
} onepass_tensor;

/* The patterns of masks.hpp, and their tensors in order. Those in brackets are optional. */
enum {
  ONEPASS_NO_PATTERN,
  ONEPASS_BOOLEAN_MASK,       /* keep */
  ONEPASS_BLOCK_LISTS,        /* counts, indices, [more counts, more indices] */
  ONEPASS_BLOCKS_AND_COLUMNS, /* block counts, block offsets, column counts, column indices */
  ONEPASS_DOCUMENTS,          /* ids, [query_ids] */
  ONEPASS_PREFIX_LM,          /* lengths */
  ONEPASS_TREE,               /* parents */
  ONEPASS_INTERVALS           /* begin, [end], [second_begin], [second_end] */
};

typedef struct onepass_pattern {
  int32_t kind; /* ONEPASS_NO_PATTERN, ... */
  onepass_tensor tensors[4];
  int64_t block_queries; /* 0: the pattern's default. */
  int64_t block_keys;
} onepass_pattern;

typedef struct onepass_named_tensor {
  const char* name;
  onepass_tensor tensor;
} onepass_named_tensor;

/* The caller's C++, which is compiled into the CUDA kernels. */
typedef struct onepass_function {
  const char* body;       /* NULL: there is no function. */
  const char* derivative; /* May be NULL. */
  const onepass_named_tensor* tensors;
  size_t tensor_count;
} onepass_function;

/* Start from onepass_problem_init. */
typedef struct onepass_problem {
  uint32_t size; /* It shows that the problem has its defaults. */

  onepass_tensor q;
  onepass_tensor k;
  onepass_tensor v;
  onepass_tensor out;

  /* These tensors are optional. */
  onepass_tensor lse;
  onepass_tensor cu_seqlens_q;
  onepass_tensor cu_seqlens_k;
  onepass_tensor seqused_q;
  onepass_tensor seqused_k;
  onepass_tensor alibi_slopes;
  onepass_tensor sinks;
  onepass_tensor page_table;
  onepass_tensor batch_indices;
  onepass_tensor left_padding;
  onepass_tensor q_descale;
  onepass_tensor k_descale;
  onepass_tensor v_descale;
  onepass_tensor k_scale;
  onepass_tensor v_scale;
  onepass_tensor total_seqused_k;
  onepass_tensor qv;
  onepass_tensor plan;

  bool causal;
  int32_t alignment;    /* ONEPASS_BOTTOM_RIGHT or ONEPASS_TOP_LEFT */
  int64_t window_left;  /* Negative: no bound. */
  int64_t window_right; /* Negative: no bound. */
  int64_t chunk;        /* 0: no chunks. */

  const float* scale; /* In host memory. NULL: 1 / sqrt(q's head size, plus qv's). */
  float softcap;      /* 0: no cap. */

  int64_t world_size; /* The ranks that the keys are dealt to. Default: 1. */
  int64_t rank;
  bool batch_invariant;
  bool quantize;        /* The fast mode, which is lossy. */
  int64_t max_seqlen_q; /* A hint. 0: unknown. */

  onepass_pattern pattern;
  onepass_function mask_function;
  onepass_tensor mask_tiles; /* Optional, like bias and seed. */
  onepass_tensor bias;
  onepass_function score_function;
  float dropout; /* The chance that a probability is zeroed. */
  onepass_tensor seed;
} onepass_problem;

/* All zeros are the defaults. */
typedef struct onepass_execution {
  void* stream;    /* CUDA: a cudaStream_t of the tensors' device. */
  void* workspace; /* On the tensors' device. See onepass_workspace_bytes. */
  size_t workspace_bytes;
  int32_t threads;   /* CPU: how many threads to use. 0: OpenMP's setting. */
  int32_t sm_margin; /* CUDA: multiprocessors to leave free. */
} onepass_execution;

/* Sets every field to its default: no tensors, no mask and the usual scale. */
void onepass_problem_init(onepass_problem* problem);

/* Stores in *bytes how much workspace onepass_attention needs for this problem. */
onepass_status onepass_workspace_bytes(const onepass_problem* problem, size_t* bytes);

/* Fills out and lse. execution may be NULL. On CUDA the work is queued on the stream. */
onepass_status onepass_attention(const onepass_problem* problem,
                                 const onepass_execution* execution);

/* Stores in *words how long a plan for this many sequences is. */
onepass_status onepass_plan_words(int64_t batch, int64_t* words);

/* Fills problem->plan. execution may be NULL. On CUDA the work is queued on the stream. */
onepass_status onepass_make_plan(const onepass_problem* problem,
                                 const onepass_execution* execution);

/* Stores in *words how long problem->mask_tiles must be. */
onepass_status onepass_mask_tile_words(const onepass_problem* problem, int64_t* words);

/* Fills problem->mask_tiles. execution may be NULL. On CUDA the work is queued on the stream. */
onepass_status onepass_make_mask_tiles(const onepass_problem* problem,
                                       const onepass_execution* execution);

/* The tensors that backward.hpp adds to the forward call. Start from all zeros. */
typedef struct onepass_gradients {
  onepass_tensor dout;
  onepass_tensor dlse; /* Optional. */
  onepass_tensor dq;
  onepass_tensor dk;
  onepass_tensor dv;
  onepass_tensor dsinks; /* Optional. */
  onepass_tensor dbias;  /* Optional. */
} onepass_gradients;

/* Stores in *bytes how much workspace onepass_attention_backward needs. */
onepass_status onepass_backward_workspace_bytes(const onepass_problem* problem,
                                                const onepass_gradients* gradients, size_t* bytes);

/* Fills dq, dk, dv, dsinks and dbias. The problem's out and lse are inputs. */
onepass_status onepass_attention_backward(const onepass_problem* problem,
                                          const onepass_gradients* gradients,
                                          const onepass_execution* execution);

/* Why this thread's latest failed call failed. The text lasts until its next failure. */
const char* onepass_last_error(void);

/* Such as "0.1.0". */
const char* onepass_version(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#endif /* ONEPASS_ONEPASS_H */
