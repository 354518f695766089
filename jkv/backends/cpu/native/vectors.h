// Vectors as wide as the instruction set that this is being compiled for, with one token in each lane.
//
// Everything here has internal linkage and calls no library template. The linker would otherwise keep one copy of a
// function for all the paths, perhaps with instructions that the processor lacks.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define JKV_INLINE inline __attribute__((always_inline))
#define JKV_UNROLL _Pragma("GCC unroll 16")

namespace {

// kStrip is how many vectors a product works on at once. With four queries each, their sums take half the registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kStrip = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kStrip = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kStrip = 4;
#else
constexpr int kLanes = 4, kStrip = 2;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

// For vectors too. If `b` is NaN, the result is `a`.
template <class T>
JKV_INLINE T max(T a, T b) {
  return b > a ? b : a;
}

template <class T>
JKV_INLINE T exchange(T &place, T value) {
  T old = place;
  place = value;
  return old;
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

JKV_INLINE Words load(const uint32_t *words) {
  Words loaded;
  __builtin_memcpy(&loaded, words, sizeof loaded);
  return loaded;
}

JKV_INLINE Floats load(const float *x) { return (Floats)load(reinterpret_cast<const uint32_t *>(x)); }
JKV_INLINE void store(float *out, Floats x) { __builtin_memcpy(out, &x, sizeof x); }

// By its bits, since a pair of integers may read as a NaN or a subnormal.
JKV_INLINE Floats filled(float x) {
  uint32_t bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  return (Floats)(bits | Words{});
}
JKV_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
JKV_INLINE Floats to_floats(Floats x) { return x; }
JKV_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFFu); }
JKV_INLINE Floats with_sign(Floats positive, Words sign) { return (Floats)((Words)positive | (sign & 0x80000000u)); }

template <int... kLane>
JKV_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

// The given lanes, counted through `a` and then `b`.
template <int... kLane>
JKV_INLINE Floats shuffled(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, Ints{kLane...});
#endif
}

// The sums of neighbouring lanes: first those of `a`, then those of `b`.
template <int... kLane>
JKV_INLINE Floats pair_sums(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffled<2 * kLane...>(a, b) + shuffled<2 * kLane + 1 ...>(a, b);
}

// Lane i of the result is the sum of the lanes of `vectors[i]`.
template <int kCount = kLanes>
JKV_INLINE Floats sum_each(const Floats *vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    return pair_sums(sum_each<kCount / 2>(vectors), sum_each<kCount / 2>(vectors + kCount / 2), Lanes{});
  }
}

// Combines all the lanes, half of them with the other half at a time.
template <int kHalf = kLanes / 2, class Combine, int... kLane>
JKV_INLINE float folded(Floats x, Combine combine, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kHalf == 0) {
    return x[0];
  } else {
    return folded<kHalf / 2>(combine(x, shuffled<(kLane ^ kHalf)...>(x, x)), combine, lanes);
  }
}

JKV_INLINE float sum_of(Floats x) { return folded(x, [](Floats a, Floats b) { return a + b; }, Lanes{}); }
JKV_INLINE float max_of(Floats x) { return folded(x, [](Floats a, Floats b) { return max(a, b); }, Lanes{}); }

// `table[index % 16]`.
JKV_INLINE Floats look_up_16(const float *table, Words index) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xFFFF, (__m512i)index, _mm512_loadu_ps(table));
#elif defined(__AVX2__)
  __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index);
  __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)index);
  return _mm256_blendv_ps(low, high, (__m256)(index << 28));
#elif defined(__aarch64__)
  return (Floats)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (uint8x16_t)((index & 15) * 0x04040404 + 0x03020100));
#else
  return Floats{table[index[0] & 15], table[index[1] & 15], table[index[2] & 15], table[index[3] & 15]};
#endif
}

// Adds the products of both 16-bit halves of each lane. Only x86 does that faster than two products of floats.
#if defined(__AVX2__)
constexpr bool kHasPairs = true;
JKV_INLINE Ints add_pairs(Ints sum, Shorts a, Words b) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // around the intrinsic, GCC copies every sum
  return sum;
#elif defined(__AVX512F__)
  return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
  return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
}
#else
constexpr bool kHasPairs = false;
Ints add_pairs(...) = delete;
#endif

// The nearest whole number, in the low 16 bits. Unlike a cast, it is defined for NaN too.
JKV_INLINE Words nearest_short(Floats x) { return (Words)(x + 0x1.8p23f) & 0xFFFF; }

// e to the x, for x <= 0. NaN stays NaN.
JKV_INLINE Floats exp_of(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a whole number's biased exponent in the low bits
  Floats twos = x * 1.44269504f, whole = twos + kRounder, r = (twos - (whole - kRounder)) * 0.693147181f;
  Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return x < -87.f ? Floats{} : series * (Floats)((Words)whole << 23);
}

JKV_INLINE Floats tanh_of(Floats x) {
  Floats e = exp_of(-2 * magnitude(x)), s = x * x;
  Floats series = x * (1 + s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835)))));
  return s < 0.09f ? series : with_sign((1 - e) / (1 + e), (Words)x);  // the quotient cancels near zero
}

// A softcap of 0 stands for none.
JKV_INLINE Floats capped(Floats scores, float softcap) {
  return softcap ? tanh_of(scores * (1 / softcap)) * softcap : scores;
}

}  // namespace
