// Compiles the code of this folder for the instruction set that the including file names.
//
// A flag such as -mavx2 would also apply to the inline functions of shared headers, and the linker
// could pick that copy for a processor without AVX2. So only the code between ONEPASS_BEGIN_ISA and
// ONEPASS_END_ISA gets the wider instructions, and it lives in a namespace of its own. Includes go
// before that region. Lambdas stay out of it, since compilers differ on their instruction set.
#pragma once

// The including file defines these:
//   ONEPASS_ISA           the namespace
//   ONEPASS_ISA_FEATURES  the compiler's names of the instructions, unless they are its default
//   ONEPASS_VECTOR_BITS   the width of a register
//   ONEPASS_PAIRS         if the products take pairs of bfloat16, and not float32
//   ONEPASS_TILES         if AMX multiplies them

#ifndef ONEPASS_ISA  // An editor or a linter is reading a header by itself.
#define ONEPASS_ISA baseline
#define ONEPASS_VECTOR_BITS 128
#endif

#if ONEPASS_VECTOR_BITS > 128
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ONEPASS_PRAGMA_TEXT(text) _Pragma(#text)
#define ONEPASS_PRAGMA(text) ONEPASS_PRAGMA_TEXT(text)

#ifndef ONEPASS_ISA_FEATURES
#define ONEPASS_BEGIN_ISA
#define ONEPASS_END_ISA
#elif defined(__clang__)
#define ONEPASS_BEGIN_ISA \
  ONEPASS_PRAGMA(         \
      clang attribute push(__attribute__((target(ONEPASS_ISA_FEATURES))), apply_to = function))
#define ONEPASS_END_ISA ONEPASS_PRAGMA(clang attribute pop)
#else
#define ONEPASS_BEGIN_ISA \
  ONEPASS_PRAGMA(GCC push_options) ONEPASS_PRAGMA(GCC target(ONEPASS_ISA_FEATURES))
#define ONEPASS_END_ISA ONEPASS_PRAGMA(GCC pop_options)
#endif
