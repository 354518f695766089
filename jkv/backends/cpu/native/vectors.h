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

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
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
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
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

// Beside a constant, GCC makes that a comparison and a blend.
#if defined(__AVX2__)
JKV_INLINE Floats max(Floats a, Floats b) {
  Floats larger;
  asm("vmaxps %2, %1, %0" : "=v"(larger) : "v"(b), "vm"(a));
  return larger;
}
#endif

template <class T>
JKV_INLINE T exchange(T &place, T value) {
  T old = place;
  place = value;
  return old;
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// The address sanitizer sees an overrun from one piece of an arena to the next only if a gap lies between them.
#if defined(__SANITIZE_ADDRESS__)
constexpr size_t kGap = 4096;
void fence(char *piece, size_t bytes, size_t room) {
  __asan_unpoison_memory_region(piece, bytes), __asan_poison_memory_region(piece + bytes, room - bytes);
}
#else
constexpr size_t kGap = 0;
void fence(char *, size_t, size_t) {}
#endif

// Hands out pieces of some memory. With none, it only counts the bytes.
class Arena {
 public:
  explicit Arena(void *memory) : memory_(static_cast<char *>(memory)) {}
  size_t used() const { return used_; }

  template <class T>
  T *take(size_t count) {
    const size_t at = exchange(used_, used_ + (count * sizeof(T) + 63) / 64 * 64 + kGap);
    if (memory_) fence(memory_ + at, count * sizeof(T), used_ - at);
    return memory_ ? reinterpret_cast<T *>(memory_ + at) : nullptr;
  }

 private:
  char *memory_;
  size_t used_ = 0;
};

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
JKV_INLINE Words widened(Halves x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)x);  // GCC would go through memory
#else
  return __builtin_convertvector(x, Words);
#endif
}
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

// Lanes of `a` and `b` in turn, from their first halves or their second.
template <int kHalf, int... kLane>
JKV_INLINE Floats zipped(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffled<kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes...>(a, b);
}

// Lane j of vector i becomes lane i of vector j.
JKV_INLINE void transpose(Floats (&square)[kLanes]) {
  JKV_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
    JKV_UNROLL for (int i = 0; i < kLanes / 2; i++) {
      next[2 * i] = zipped<0>(square[i], square[i + kLanes / 2], Lanes{});
      next[2 * i + 1] = zipped<1>(square[i], square[i + kLanes / 2], Lanes{});
    }
    JKV_UNROLL for (int i = 0; i < kLanes; i++) square[i] = next[i];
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

// Left to itself, GCC reorders a chain of integer sums, and runs out of registers.
JKV_INLINE Ints pinned(Ints sum) {
  asm("" : "+v"(sum));
  return sum;
}

JKV_INLINE Ints add_pairs(Ints sum, Shorts a, Words b) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // around the intrinsic, GCC copies every sum
  return sum;
#elif defined(__AVX512F__)
  return pinned(sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#else
  return pinned(sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#endif
}
#else
constexpr bool kHasPairs = false;
Ints add_pairs(...) = delete;
#endif

// Products of unsigned bytes with signed ones, added up in fours. Without VNNI the sums have 16 bits until the end.
#if defined(__AVX512VNNI__)
constexpr bool kHasWideSums = true;
JKV_INLINE Ints add_bytes(Ints sum, Words a, Words b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
JKV_INLINE Ints byte_sums(Ints sum) { return sum; }
#elif defined(__AVX2__)
constexpr bool kHasWideSums = false;
JKV_INLINE Ints add_bytes(Ints sum, Words a, Words b) {
#if defined(__AVX512F__)
  return pinned((Ints)((Shorts)sum + (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b)));
#else
  return pinned((Ints)((Shorts)sum + (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b)));
#endif
}
JKV_INLINE Ints byte_sums(Ints sum) { return add_pairs(Ints{}, (Shorts)sum, 0x10001 | Words{}); }
#else
constexpr bool kHasWideSums = false;
#endif

// In each quad, which is four lanes, byte i becomes the byte of `table` that the low bits of `index[i]` name.
#if defined(__AVX512F__)
JKV_INLINE Words look_up_bytes(Words table, Words index) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}
#elif defined(__AVX2__)
JKV_INLINE Words look_up_bytes(Words table, Words index) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}
#endif

// The same four words in each quad.
template <uint32_t... kWord, int... kLane>
JKV_INLINE Words each_quad(std::integer_sequence<int, kLane...>) {
  constexpr uint32_t words[] = {kWord...};
  return Words{words[kLane % 4]...};
}

// Combines the lanes of each quad, and leaves the result in all four.
template <class Combine, int... kLane>
JKV_INLINE Floats over_quads(Floats x, Combine combine, std::integer_sequence<int, kLane...>) {
  x = combine(x, shuffled<(kLane ^ 1)...>(x, x));
  return combine(x, shuffled<(kLane ^ 2)...>(x, x));
}

// The nearest whole number, in the low 16 bits. Unlike a cast, it is defined for NaN too.
JKV_INLINE Words nearest_short(Floats x) { return (Words)(x + 0x1.8p23f) & 0xFFFF; }

// e to the x, for x <= 0. NaN stays NaN. A coarse one is within 1e-4, for weights that are rounded further.
template <bool kIsCoarse = false>
JKV_INLINE Floats exp_of(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a whole number's biased exponent in the low bits
  Floats twos = x * 1.44269504f, whole = twos + kRounder, rest = twos - (whole - kRounder), r = rest * 0.693147181f;
  if constexpr (kIsCoarse) {
    Floats series = 1 + rest * (0.693283f + rest * (0.242211f + rest * 0.0550087f));
    return (Floats)((Ints)(series * (Floats)((Words)whole << 23)) & ~(x < -87.f));
  }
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
