// Thin wrappers of single instructions. Ampere has all that do not name a later GPU.
#pragma once

#include "cuda/kernels/common/target.cuh"
#include "cuda/kernels/forward_config.cuh"
#include "onepass/dtype.hpp"

namespace onepass::cuda {

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000U);
constexpr float kLn2 = 0.693147180559945F;

/// Calls `body(0)` to `body(kCount - 1)`, unrolled: an index known only at run time would move a
/// register array to memory.
template <int kCount, typename Body>
void unrolled(Body body) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) body(index);
}

// Threads and warps.

inline int thread_index() {
  int index;
  asm("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0);
  return index;
}

inline int block_index() {
  int index;
  asm("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

inline int block_count() {
  int count;
  asm("mov.u32 %0, %%nctaid.x;" : "=r"(count));
  return count;
}

inline int lane_index() { return thread_index() & (kWarpThreads - 1); }

inline void sync_block() { asm volatile("bar.sync 0;" ::: "memory"); }
inline void sync_warp() { asm volatile("bar.warp.sync -1;" ::: "memory"); }

inline int from_lane(int value, int lane) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(lane));
  return value;
}

inline float from_lane(float value, int lane) {
  return __builtin_bit_cast(float, from_lane(__builtin_bit_cast(int, value), lane));
}

inline const char* from_lane(const char* pointer, int lane) {
  asm volatile(
      "{ .reg .b32 a, b; mov.b64 {a, b}, %0; shfl.sync.idx.b32 a, a, %1, 31, -1;"
      "  shfl.sync.idx.b32 b, b, %1, 31, -1; mov.b64 %0, {a, b}; }"
      : "+l"(pointer)
      : "r"(lane));
  return pointer;
}

inline int least_of_lanes(int value) {
  asm volatile("redux.sync.min.s32 %0, %0, -1;" : "+r"(value));
  return value;
}

/// Tells the compiler that all lanes hold the same value. What follows from it can then live in
/// the warp's uniform registers, and branches on it cannot diverge.
inline int uniform(int value) {
  if constexpr (kIsHopper) return from_lane(value, 0);
  // For Ampere, ptxas does not trust a shuffle that ends a loop.
  return least_of_lanes(value);
}

inline float uniform(float value) { return from_lane(value, 0); }

/// The same kernel parameters, which the compiler then does not know to be the same. So it does not
/// prepare what rare code needs of them before the loop around it, and keep that in registers.
template <typename Params>
const Params& afresh(const Params& params) {
  return (&params)[uniform(0)];
}

inline float from_lane_xor(float value, int mask) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(value) : "r"(mask));
  return value;
}

inline bool any_lane(bool vote) {
  int result;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; vote.sync.any.pred p, p, -1; selp.b32 %0, 1, 0, p; }"
      : "=r"(result)
      : "r"(static_cast<int>(vote)));
  return result != 0;
}

inline unsigned lanes_where(bool vote) {
  unsigned lanes;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1; }"
               : "=r"(lanes)
               : "r"(static_cast<int>(vote)));
  return lanes;
}

inline int sum_of_lanes(int value) {
  asm volatile("redux.sync.add.s32 %0, %0, -1;" : "+r"(value));
  return value;
}

/// The sum over this lane and those before it, but no more than `limit`.
inline int running_sum_of_lanes(int value, int limit) {
#pragma unroll
  for (int step = 1; step < kWarpThreads; step *= 2) {
    const unsigned before = from_lane(value, lane_index() - step);
    if (lane_index() >= step) value = static_cast<int>(lesser<unsigned>(value + before, limit));
  }
  return value;
}

/// What the block wrote before is visible to whoever adds later, and the reverse.
inline unsigned fetch_and_add_in_order(unsigned* counter, unsigned value) {
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;"
               : "+r"(value)
               : "l"(counter)
               : "memory");
  return value;
}

/// What was written before the additions that it sees is visible to the block.
inline unsigned load_in_order(const unsigned* counter) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

inline unsigned fetch_and_increment(unsigned* counter) {
  unsigned old;
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(old)
               : "l"(counter)
               : "memory");
  return old;
}

// Arithmetic.

inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float binary_log(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float hyperbolic_tangent(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float magnitude(float x) {
  asm("abs.f32 %0, %0;" : "+f"(x));
  return x;
}

/// `first ? a : b`, which the compiler cannot turn into a choice of addresses.
inline int select(bool first, int a, int b) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.b32 %0, %0, %1, p; }"
      : "+r"(a)
      : "r"(b), "r"(static_cast<int>(first)));
  return a;
}

/// Ignores NaN.
inline float maximum(float a, float b) {
  asm("max.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

inline float maximum_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

inline float warp_maximum(float value) {
  unrolled<5>([&](int step) { value = maximum(value, from_lane_xor(value, 1 << step)); });
  return value;
}

inline float warp_sum(float value) {
  unrolled<5>([&](int step) { value += from_lane_xor(value, 1 << step); });
  return value;
}

/// A product that is rounded, and never fused with an addition that follows.
inline float rounded_product(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// `a * b + c` with one rounding, whichever way the compiler would have fused it.
inline float fused(float a, float b, float c) {
  asm("fma.rn.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

inline int count_bits(unsigned word) {
  asm("popc.b32 %0, %0;" : "+r"(word));
  return static_cast<int>(word);
}

/// `word` is not 0.
inline int highest_bit(unsigned word) {
  asm("bfind.u32 %0, %0;" : "+r"(word));
  return static_cast<int>(word);
}

/// A word with its lowest `count` bits set. Any count is allowed.
inline unsigned low_bits(int count) {
  unsigned bits;
  asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"(greater(count, 0)));
  return bits;
}

/// Two 16-bit elements in one word.
template <DType kType>
unsigned narrow_pair(float first, float second) {
  unsigned pair;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

inline void widen_float16_pair(unsigned pair, float& first, float& second) {
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(first), "=f"(second)
      : "r"(pair));
}

/// Four numbers, rounded and clamped to unsigned bytes, in one word. Hopper takes two at a time.
inline unsigned round_byte_quad(float a, float b, float c, float d) {
  unsigned quad;
  asm("{ .reg .s32 a, b, c, d, high; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;"
      "  cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat.u8.s32.b32 high, d, c, 0;"
      "  cvt.pack.sat.u8.s32.b32 %0, b, a, high; }"
      : "=r"(quad)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return quad;
}

/// Four float8 elements in one word, from Ada on.
inline unsigned narrow_float8_quad(float a, float b, float c, float d) {
  unsigned quad;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(quad)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return quad;
}

// Memory and the warp's matrix unit.

/// Writes one element of any float type.
template <DType kType>
void store_number(void* to, float value) {
  if constexpr (kType == DType::kFloat32) {
    *static_cast<float*>(to) = value;
  } else {
    *static_cast<unsigned short*>(to) = static_cast<unsigned short>(narrow_pair<kType>(value, 0));
  }
}

/// Words that move in one access.
template <int kCount>
struct alignas(4 * kCount) Words {
  unsigned word[kCount];
};

inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

inline int fetch_and_increment_shared(int* counter) {
  int old;
  asm volatile("atom.shared.add.s32 %0, [%1], 1;"
               : "=r"(old)
               : "r"(shared_address(counter))
               : "memory");
  return old;
}

/// A hint for an access, after which its lines are the first to leave L2.
inline unsigned long long evict_first_policy() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// Stores if `enabled`, without a branch.
inline void store_global(void* to, const Words<2>& w, bool enabled) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
                   static_cast<int>(enabled)),
               "l"(to), "r"(w.word[0]), "r"(w.word[1]));
}

inline void store_global(void* to, const Words<4>& w, bool enabled) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          static_cast<int>(enabled)),
      "l"(to), "r"(w.word[0]), "r"(w.word[1]), "r"(w.word[2]), "r"(w.word[3]));
}

/// Four 8 x 8 matrices. Lane `i` gives the address of row `i % 8` of matrix `i / 8`.
inline Words<4> load_matrices(unsigned row_address) {
  Words<4> m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.word[0]), "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3])
               : "r"(row_address)
               : "memory");
  return m;
}

inline Words<4> load_matrices_transposed(unsigned row_address) {
  Words<4> m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.word[0]), "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3])
               : "r"(row_address)
               : "memory");
  return m;
}

/// The reverse of `load_matrices`, from Hopper on.
inline void store_matrices(unsigned row_address, const Words<4>& m) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(m.word[0]), "r"(m.word[1]), "r"(m.word[2]), "r"(m.word[3])
      : "memory");
}

/// d (16 x 8) += a (16 x 16) · b (16 x 8).
template <DType kType>
void mma(float* d, const Words<4>& a, unsigned b_low, unsigned b_high) {
  if constexpr (kType == DType::kBFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b_low), "r"(b_high));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b_low), "r"(b_high));
  }
}

/// Brings a line into L2. That is coherent, so the kernel before may still be writing it.
inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace onepass::cuda
