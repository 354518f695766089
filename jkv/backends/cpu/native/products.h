// The two inner loops. Each keeps a strip of vectors times a group of queries in registers, and decodes as it goes.
//
// Both meet a vector's elements word by word, and so in another order than the model's. A slot is a place in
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

// `products[c][g]` is query g times the levels of the tokens in `strip[c]`. The queries are `[slots][kGroup]`.
template <int kQueries, class Codec>
void multiply_keys(Codec codec, const jkv::Field &field, const Chunk *strip, const float *queries,
                   Floats (*products)[kGroup]) {
  constexpr int kPlanes = 32 / Codec::kWidth;
  Floats sums[kStrip][kQueries] = {};
  for (int row = field.row; row < field.row + field.words; row++) {
    Words words[kStrip];
    JKV_UNROLL for (int c = 0; c < kStrip; c++) {
      words[c] = strip[c].word(row);
      if (kIsInMemory<Codec> && c * kLanes % 16 == 0) strip[c].prefetch(row);
    }
    JKV_UNROLL for (int plane = 0; plane < kPlanes; plane++, queries += kGroup) {
      JKV_UNROLL for (int c = 0; c < kStrip; c++) {
        Floats levels = codec(words[c], plane * Codec::kWidth);
        JKV_UNROLL for (int g = 0; g < kQueries; g++) sums[c][g] += levels * queries[g];
      }
    }
  }
  JKV_UNROLL for (int c = 0; c < kStrip; c++) {
    JKV_UNROLL for (int g = 0; g < kQueries; g++) products[c][g] = sums[c][g];
  }
}

// Adds the tokens' levels under `weights[chunk][g]` to `weighted`, which is `[slots][kGroup]` and first shrinks by `decay`.
template <int kQueries, class Codec>
void multiply_values(Codec codec, const jkv::Field &field, const Chunk *chunks, int count,
                     const Floats (*weights)[kGroup], Floats decay, Floats *weighted) {
  // A strip is some planes of one word, or all the planes of several.
  constexpr int kPlanes = 32 / Codec::kWidth, kStripPlanes = min(kPlanes, kStrip), kStripWords = kStrip / kStripPlanes;
  for (int word = 0; word < field.words; word += kStripWords) {
    int rows[kStripWords];
    JKV_UNROLL for (int i = 0; i < kStripWords; i++) rows[i] = field.row + min(word + i, field.words - 1);
    JKV_UNROLL for (int plane = 0; plane < kPlanes; plane += kStripPlanes) {
      Floats sums[kStrip * kGroup] = {};
      for (int c = 0; c < count; c++) {
        JKV_UNROLL for (int i = 0; i < kStrip; i++) {
          int row = rows[i / kStripPlanes], own_plane = plane + i % kStripPlanes;
          if (kIsInMemory<Codec> && own_plane == 0) chunks[c].prefetch(row);
          Floats levels = codec(chunks[c].word(row), own_plane * Codec::kWidth);
          JKV_UNROLL for (int g = 0; g < kQueries; g++) sums[i * kGroup + g] += levels * weights[c][g];
        }
      }
      JKV_UNROLL for (int i = 0; i < kStrip * kGroup; i += kLanes, weighted++) {
        *weighted = *weighted * decay + sum_each(sums + i);
      }
    }
  }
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
