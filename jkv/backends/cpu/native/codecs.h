// From codes to levels, as each encoding in jkv/encodings defines them.
//
// A codec gives the levels of the codes that lie at bit `shift` of some words, whatever their other bits are.
#pragma once

#include "job.h"
#include "vectors.h"

namespace {

// How a codec's levels enter a product: as floats, one to a lane.
struct InFloats {
  using Sum = Floats;
  static constexpr int kTogether = 1;
  static JKV_INLINE Sum add(Sum sum, Floats levels, Floats factors) { return sum + levels * factors; }
};

struct Float32 : InFloats {
  static constexpr int kWidth = 32;
  JKV_INLINE Floats operator()(Words words, int) const { return (Floats)words; }
};

struct Bfloat16 : InFloats {
  static constexpr int kWidth = 16;
  JKV_INLINE Floats operator()(Words words, int shift) const {
    return (Floats)(shift ? words & 0xFFFF0000u : words << 16);
  }
};

// A float's bits, rounded so that its lowest ones can be dropped.
JKV_INLINE Words nearest_bits(Words bits, int dropped) {
  return (bits + ((bits >> dropped) & 1) + ((1u << (dropped - 1)) - 1)) & (~0u << dropped);
}

// A float with a short exponent: float16, or fp8, which has no infinity.
template <int kBits, int kExponent>
struct ShortFloat : InFloats {
  static constexpr int kWidth = kBits, kBias = (1 << (kExponent - 1)) - 1;

  JKV_INLINE Floats operator()(Words words, int shift) const {
    Words top = words << (32 - kBits - shift);
    Words rebiased =
        ((top >> (8 - kExponent)) & (((1u << (kBits - 1)) - 1) << (24 + kExponent - kBits))) + ((127 - kBias) << 23);
    // Read as a normal number, a subnormal one has a leading 1 and too low an exponent. Only then is this the smaller.
    Floats normal = (Floats)rebiased, subnormal = 2 * normal - 2.f / (1 << kBias);
    Floats level = subnormal < normal ? subnormal : normal;
    if (kBits == 16) level = normal >= 65536.f ? (Floats)(rebiased | 0x7F800000u) : level;
    return with_sign(level, top);
  }

  // The code of the nearest level, for a number that is in range or not finite.
  static JKV_INLINE Words code_of(Floats x) {
    constexpr int kDropped = 24 + kExponent - kBits;
    constexpr float kRounder = 2.f * (1 << kDropped) / (1 << kBias);  // its last bit is worth the smallest step
    const Floats size = magnitude(x);
    const Words normal = (nearest_bits((Words)size, kDropped) - ((127 - kBias) << 23)) >> kDropped;
    const Words finite = size < 2.f / (1 << kBias) ? (Words)(size + kRounder) - (Words)filled(kRounder) : normal;
    const Words other = ((Words)size >> kDropped | (Words)(x != x)) & ((1 << (kBits - 1)) - 1);
    return (size < __builtin_inff() ? finite : other) | (Words)x >> 31 << (kBits - 1);
  }
};
using Float16 = ShortFloat<16, 5>;
using Fp8 = ShortFloat<8, 4>;

JKV_INLINE Floats signed_levels(Words words, int shift, int width) {
  return to_floats((Ints)(words << (32 - width - shift)) >> (32 - width));
}

template <int kBits>
struct Signed : InFloats {
  static constexpr int kWidth = kBits;
  JKV_INLINE Floats operator()(Words words, int shift) const { return signed_levels(words, shift, kBits); }
};

struct Table16 : InFloats {
  static constexpr int kWidth = 4;
  const float *table;
  JKV_INLINE Floats operator()(Words words, int shift) const { return look_up_16(table, words >> shift); }
};

// Signed codes as 16-bit integers, one from each half of a word, to multiply by factors that are 16-bit too.
template <int kBits>
struct Pairs {
  using Sum = Ints;
  static constexpr int kWidth = kBits, kTogether = 2;
  JKV_INLINE Shorts operator()(Words words, int shift) const {
    return (Shorts)(words << (16 - kBits - shift)) >> (16 - kBits);
  }
  template <class Levels>
  static JKV_INLINE Sum add(Sum sum, Levels levels, Floats factors) { return add_pairs(sum, levels, (Words)factors); }
};

// Signed codes of 4 bits become bytes, to multiply by queries and weights of 8 bits. See nibbles.h.
JKV_INLINE bool takes_bytes(const jkv::Part &part, int width) {
  return kHasPairs && part.kind == jkv::kSigned && width == 4 && part.dtype == jkv::kBfloat16;
}

constexpr float kSignedNibbles[] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};

// Calls `use` with the codec for a part's codes in a field of that width, if the compiler knows one.
template <class Use>
JKV_INLINE bool with_codec(const jkv::Part &part, int width, Use use) {
  if (part.kind == jkv::kFloat32) return use(Float32{}), true;
  if (part.kind == jkv::kBfloat16) return use(Bfloat16{}), true;
  if (part.kind == jkv::kFloat16) return use(Float16{}), true;
  if (part.kind == jkv::kFp8) return use(Fp8{}), true;
  if (part.kind == jkv::kSigned && width == 8) return use(Signed<8>{}), true;
  // Where one vector holds the whole table, a look-up is cheaper than a sign extension and a conversion.
  if constexpr (kLanes < 16)
    if (part.kind == jkv::kSigned && width == 4) return use(Signed<4>{}), true;
  if (part.kind != jkv::kAffine && width == 4)
    return use(Table16{{}, part.kind == jkv::kTable ? part.table : kSignedNibbles}), true;
  return false;
}

// Factors of 16 bits are as fine as a 16-bit logical dtype. A float32 cache keeps its float32 products.
JKV_INLINE bool takes_pairs(const jkv::Part &part) {
  return kHasPairs && part.kind == jkv::kSigned && part.dtype != jkv::kFloat32;
}

// The same, with the fastest codec for a product.
template <class Use>
JKV_INLINE void with_product_codec(const jkv::Part &part, int width, Use use) {
  if constexpr (kHasPairs)
    if (takes_pairs(part)) return width == 4 ? use(Pairs<4>{}) : use(Pairs<8>{});
  with_codec(part, width, use);
}

JKV_INLINE Floats look_up(const float *table, Words codes, int bits) {
  if (bits <= 4) return look_up_16(table, codes);
  Floats levels;
  for (int lane = 0; lane < kLanes; lane++) levels[lane] = table[codes[lane]];
  return levels;
}

// The nearest value of a logical dtype.
JKV_INLINE Floats round_to(Floats x, jkv::Kind dtype) {
  if (dtype == jkv::kFloat32) return x;
  Floats rounded = (Floats)nearest_bits((Words)x, dtype == jkv::kBfloat16 ? 16 : 13);
  // The last bit of 0.75 is worth float16's smallest step.
  return dtype == jkv::kBfloat16 ? rounded : magnitude(x) < 0x1p-14f ? (x + 0.75f) - 0.75f : rounded;
}

}  // namespace
