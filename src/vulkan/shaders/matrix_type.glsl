// The element of cooperative matrices.
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
#extension GL_KHR_cooperative_matrix : require

#ifdef BFLOAT16_MATRICES
#extension GL_EXT_bfloat16 : require
#define Element bfloat16_t
#define Element2 bf16vec2
#define bits_of bfloat16BitsToUintEXT
#else
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define Element float16_t
#define Element2 f16vec2
#define bits_of float16BitsToUint16
#endif
