// From codes to levels, as each encoding in jkv/encodings defines them.
//
// A codec gives the levels of the codes that lie at bit `shift` of some words, whatever their other bits are.
#pragma once

#include "job.h"
#include "vectors.h"

namespace {

struct Float32 {
  static constexpr int kWidth = 32;
  JKV_INLINE Floats operator()(Words words, int) const { return (Floats)words; }
};

struct Bfloat16 {
  static constexpr int kWidth = 16;
  JKV_INLINE Floats operator()(Words words, int shift) const { return (Floats)(shift ? words & 0xFFFF0000u : words << 16); }
};

// A float with a short exponent: float16, or fp8, which has no infinity.
template <int kBits, int kExponent>
struct ShortFloat {
  static constexpr int kWidth = kBits, kBias = (1 << (kExponent - 1)) - 1;

  JKV_INLINE Floats operator()(Words words, int shift) const {
    Words top = words << (32 - kBits - shift);
    Words rebiased = ((top >> (8 - kExponent)) & (((1u << (kBits - 1)) - 1) << (24 + kExponent - kBits))) + ((127 - kBias) << 23);
    // Read as a normal number, a subnormal one has a leading 1 and too low an exponent. Only then is this the smaller.
    Floats normal = (Floats)rebiased, subnormal = 2 * normal - 2.f / (1 << kBias);
    Floats level = subnormal < normal ? subnormal : normal;
    if (kBits == 16) level = normal >= 65536.f ? (Floats)(rebiased | 0x7F800000u) : level;
    return with_sign(level, top);
  }
};
using Float16 = ShortFloat<16, 5>;
using Fp8 = ShortFloat<8, 4>;

JKV_INLINE Floats signed_levels(Words words, int shift, int width) {
  return to_floats((Ints)(words << (32 - width - shift)) >> (32 - width));
}

template <int kBits>
struct Signed {
  static constexpr int kWidth = kBits;
  JKV_INLINE Floats operator()(Words words, int shift) const { return signed_levels(words, shift, kBits); }
};

struct Table16 {
  static constexpr int kWidth = 4;
  const float *table;
  JKV_INLINE Floats operator()(Words words, int shift) const { return look_up_16(table, words >> shift); }
};

// Calls `use` with the part's codec, if it has one whose width the compiler knows.
template <class Use>
JKV_INLINE bool with_codec(const jkv::Part &part, Use use) {
  int width = part.high.width ? 0 : part.low.width;
  if (part.kind == jkv::kFloat32) return use(Float32{}), true;
  if (part.kind == jkv::kBfloat16) return use(Bfloat16{}), true;
  if (part.kind == jkv::kFloat16) return use(Float16{}), true;
  if (part.kind == jkv::kFp8) return use(Fp8{}), true;
  if (part.kind == jkv::kSigned && width == 8) return use(Signed<8>{}), true;
  // Where one vector holds the whole table, a look-up is cheaper than a sign extension and a conversion.
  if constexpr (kLanes < 16)
    if (part.kind == jkv::kSigned && width == 4) return use(Signed<4>{}), true;
  if (part.kind != jkv::kAffine && width == 4) return use(Table16{part.table}), true;
  return false;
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
  int dropped = dtype == jkv::kBfloat16 ? 16 : 13;
  Words bits = (Words)x;
  Floats rounded = (Floats)((bits + ((bits >> dropped) & 1) + ((1u << (dropped - 1)) - 1)) & (~0u << dropped));
  // The last bit of 0.75 is worth float16's smallest step.
  return dtype == jkv::kBfloat16 ? rounded : magnitude(x) < 0x1p-14f ? (x + 0.75f) - 0.75f : rounded;
}

}  // namespace
