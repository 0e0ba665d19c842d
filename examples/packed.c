/* Two packed sequences, of 2 and 3 tokens, through the C API. All scores are equal, so each token
 * gets the mean of its own sequence's values, and this prints "1.5 1.5 4 4 4". */
#include <stdio.h>

#include <onepass/onepass.h>

enum { kTokens = 5, kDim = 8 };

/* (tokens, heads, dim), with one head. */
static onepass_tensor view(void* numbers) {
  const onepass_tensor tensor = {.data = numbers,
                                 .dtype = ONEPASS_FLOAT32,
                                 .rank = 3,
                                 .shape = {kTokens, 1, kDim},
                                 .strides = {kDim, kDim, 1}};
  return tensor;
}

int main(void) {
  float q[kTokens][kDim] = {{0}};
  float k[kTokens][kDim] = {{0}};
  float v[kTokens][kDim] = {{1}, {2}, {3}, {4}, {5}};
  float out[kTokens][kDim];
  int32_t starts[] = {0, 2, 5};
  const onepass_tensor cu_seqlens = {
      .data = starts, .dtype = ONEPASS_INT32, .rank = 1, .shape = {3}, .strides = {1}};

  onepass_problem problem;
  onepass_problem_init(&problem);
  problem.q = view(q);
  problem.k = view(k);
  problem.v = view(v);
  problem.out = view(out);
  problem.cu_seqlens_q = cu_seqlens;
  problem.cu_seqlens_k = cu_seqlens;
  if (onepass_attention(&problem, NULL) != ONEPASS_OK) {
    puts(onepass_last_error());
    return 1;
  }

  for (int token = 0; token < kTokens; ++token) printf("%g ", out[token][0]);
  printf("\n");
  return 0;
}
