// The two inner loops. Each keeps a strip of vectors times a group of queries in registers, and decodes as it goes.
//
// Both meet a vector's elements word by word, and so in another order than the model's. A seat is a place in
// that order.
#pragma once

#include "tokens.h"

namespace {

constexpr int kGroup = 4;  // queries

// Levels that `decode` has left in the processor's cache.
struct Decoded : Float32 {};

template <class Codec>
constexpr bool kIsInMemory = true;
template <>
constexpr bool kIsInMemory<Decoded> = false;

// `products[c][g]` is query g times the levels of the tokens in `chunks[c]`. The queries are `[seats][kGroup]`.
template <int kQueries, class Codec>
JKV_INLINE void multiply_keys(Codec codec, const jkv::Field &field, Chunks chunks, const float *queries,
                              Floats (*products)[kGroup]) {
  Chunk strip[kStrip];  // copies, which stay in registers
  JKV_UNROLL for (int c = 0; c < kStrip; c++) strip[c] = chunks[c];
  constexpr int kPlanes = 32 / Codec::kWidth / Codec::kTogether;
  typename Codec::Sum sums[kStrip][kQueries] = {};
  for (int row = field.row; row < field.row + field.words; row++) {
    Words words[kStrip];
    JKV_UNROLL for (int c = 0; c < kStrip; c++) {
      words[c] = strip[c].word(row);
      if (kIsInMemory<Codec> && c * kLanes % 16 == 0) strip[c].prefetch(row);
    }
    JKV_UNROLL for (int plane = 0; plane < kPlanes; plane++, queries += kGroup) {
      decltype(codec(Words{}, 0)) levels[kStrip];
      JKV_UNROLL for (int c = 0; c < kStrip; c++) levels[c] = codec(words[c], plane * Codec::kWidth);
      JKV_UNROLL for (int g = 0; g < kQueries; g++) {
        JKV_UNROLL for (int c = 0; c < kStrip; c++) sums[c][g] = codec.add(sums[c][g], levels[c], filled(queries[g]));
      }
    }
  }
  JKV_UNROLL for (int c = 0; c < kStrip; c++) {
    JKV_UNROLL for (int g = 0; g < kQueries; g++) products[c][g] = to_floats(sums[c][g]);
  }
}

// The levels in one plane of a word: of one chunk's tokens, or of two chunks' in the halves of each lane.
template <class Codec>
JKV_INLINE auto levels_of_tokens(Codec codec, Chunks chunks, int first, int row, int plane) {
  const int shift = plane * Codec::kWidth;
  JKV_UNROLL for (int c = 0; c < Codec::kTogether; c++)
    if (kIsInMemory<Codec> && plane == 0) chunks[first + c].prefetch(row);
  if constexpr (Codec::kTogether == 1) {
    return codec(chunks[first].word(row), shift);
  } else {
    const Words a = chunks[first].word(row), b = chunks[first + 1].word(row);
    return codec(shift < 16 ? (a & 0xFFFF) | b << 16 : a >> 16 | (b & 0xFFFF0000u), shift % 16);
  }
}

// Adds the tokens' levels under `weights[chunk][g] * units[g]` to `weighted`, which is `[seats][kGroup]` and first
// shrinks by `decay`. Only weights that come in pairs have units.
template <int kQueries, class Codec>
void multiply_values(Codec codec, const jkv::Field field, Chunks chunks, int count,
                     const Floats (*weights)[kGroup], const Floats *units, Floats decay, Floats *weighted) {
  // A strip is some planes of one word, or all the planes of several.
  constexpr int kPlanes = 32 / Codec::kWidth, kStripPlanes = min(kPlanes, kStrip), kStripWords = kStrip / kStripPlanes;
  for (int word = 0; word < field.words; word += kStripWords) {
    int rows[kStripWords];
    JKV_UNROLL for (int i = 0; i < kStripWords; i++) rows[i] = field.row + min(word + i, field.words - 1);
    JKV_UNROLL for (int plane = 0; plane < kPlanes; plane += kStripPlanes) {
      typename Codec::Sum sums[kStrip][kGroup] = {};
      for (int c = 0; c < count; c += Codec::kTogether) {
        JKV_UNROLL for (int i = 0; i < kStrip; i++) {
          auto levels = levels_of_tokens(codec, chunks, c, rows[i / kStripPlanes], plane + i % kStripPlanes);
          JKV_UNROLL for (int g = 0; g < kQueries; g++) sums[i][g] = codec.add(sums[i][g], levels, weights[c][g]);
        }
      }
      Floats lanes[kStrip * kGroup];
      JKV_UNROLL for (int i = 0; i < kStrip * kGroup; i++) {
        lanes[i] = to_floats(sums[i / kGroup][i % kGroup]);
        if (Codec::kTogether == 2 && i % kGroup < kQueries) lanes[i] *= units[i % kGroup];
      }
      JKV_UNROLL for (int i = 0; i < kStrip * kGroup; i += kLanes, weighted++) {
        *weighted = *weighted * decay + sum_each(lanes + i);
      }
    }
  }
}

// What one step of a 16-bit factor is worth, if the largest is `top`. `sum` passes NaN on, which a maximum drops.
template <class T>
JKV_INLINE T unit_for(T top, T sum) {
  return max(top * (1.f / 32767), 0x1p-126f - T{}) + (sum - sum);
}

// Packs query g's weights in pairs, in place, and gives their unit. Each lane has its own, so that a large weight
// rounds few small ones to zero.
Floats pair_weights(Floats (*weights)[kGroup], int g, int count) {
  Floats top = {}, sum = {};
  for (int c = 0; c < count; c++) top = max(top, magnitude(weights[c][g])), sum += weights[c][g];
  const Floats unit = unit_for(top, sum), steps = 1 / unit;
  for (int c = 0; c < count; c += 2) {
    const Words second = c + 1 < count ? nearest_short(weights[c + 1][g] * steps) : Words{};
    weights[c][g] = (Floats)(nearest_short(weights[c][g] * steps) | second << 16);
  }
  return unit;
}

// The same for query g, whose seats for each word go from `planes` to half as many.
float pair_query(float *queries, int g, int words, int planes) {
  float top = 0, sum = 0;
  for (int seat = 0; seat < words * planes; seat++) {
    const float size = __builtin_fabsf(queries[seat * kGroup + g]);
    top = max(top, size), sum += size;
  }
  // The second bound keeps a long vector's products with levels of 128 within 31 bits.
  const float unit = unit_for(max(top, sum * (1.f / 500)), sum), steps = 1 / unit;
  auto rounded = [&](int seat) { return nearest_short(filled(queries[seat * kGroup + g] * steps))[0]; };
  for (int word = 0, half = planes / 2; word < words; word++)
    for (int plane = 0; plane < half; plane++) {
      const uint32_t pair = rounded(word * planes + plane) | rounded(word * planes + half + plane) << 16;
      __builtin_memcpy(queries + (word * half + plane) * kGroup + g, &pair, sizeof pair);
    }
  return unit;
}

// Calls `use` with a constant for the number of queries in a group.
template <class Use>
JKV_INLINE void with_constant(int queries, Use use) {
  if (queries == 1) return use(std::integral_constant<int, 1>{});
  if (queries == 2) return use(std::integral_constant<int, 2>{});
  if (queries == 3) return use(std::integral_constant<int, 3>{});
  use(std::integral_constant<int, kGroup>{});
}

}  // namespace
