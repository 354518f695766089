// The two inner loops for `takes_bytes`. Four products of bytes are one instruction, or two without VNNI.
#pragma once

#include "products.h"

namespace {

// Chunks whose weights, as bytes, share a unit in each quad. Eight pairs of products just fit 16 bits.
constexpr int kByteRun = kHasWideSums ? 16 : 8;

// Turns query g's eight seats for each word into two words of bytes, and gives their unit.
// `sum` becomes that of the rounded query.
float byte_query(float *queries, int g, int words, float &sum) {
  float top = 0;
  for (int seat = 0; seat < words * 8; seat++) top = max(top, __builtin_fabsf(queries[seat * kGroup + g]));
  const float unit = max(top * (1.f / 127), 0x1p-126f) + (sum - sum), steps = 1 / unit;
  int total = 0;
  for (int word = 0; word < words; word++) {
    int8_t bytes[2][4];
    for (int i = 0; i < 8; i++)
      total += bytes[i % 2][i / 2] = nearest_short(filled(queries[(word * 8 + i) * kGroup + g] * steps))[0];
    for (int nibble = 0; nibble < 2; nibble++)
      __builtin_memcpy(queries + (word * 2 + nibble) * kGroup + g, bytes[nibble], 4);
  }
  sum = total * unit;
  return unit;
}

#if defined(__AVX2__)
// The levels in a word's low nibbles and in its high ones.
struct Bytes {
  Words of[2];
};

// Levels that are 8 too high, so that they have no sign.
struct KeyNibbles {
  JKV_INLINE Bytes operator()(const Chunk &chunk, int row) const {
    const Words codes = chunk.word(row);
    return {(codes & 0x0F0F0F0F) ^ 0x08080808, (codes >> 4 & 0x0F0F0F0F) ^ 0x08080808};
  }
};

// Lane j of each quad gets byte j of the quad's four tokens.
struct ValueNibbles {
  // Where sums are wide, a nibble at the top of its byte serves as it is.
  static constexpr float kWorth = kHasWideSums ? 1.f / 16 : 1;

  JKV_INLINE Bytes operator()(const Chunk &chunk, int row) const {
    const Words transposed = each_quad<0x0C080400, 0x0D090501, 0x0E0A0602, 0x0F0B0703>(Lanes{});
    const Words bytes = look_up_bytes(chunk.word(row), transposed);
    if (kHasWideSums) return {bytes << 4 & 0xF0F0F0F0u, bytes & 0xF0F0F0F0u};
    const Words levels = each_quad<0x03020100, 0x07060504, 0xFBFAF9F8, 0xFFFEFDFC>(Lanes{});
    return {look_up_bytes(levels, bytes & 0x0F0F0F0F), look_up_bytes(levels, bytes >> 4 & 0x0F0F0F0F)};
  }
};

// Either kind, as `unpack` has left it in the processor's cache for many queries.
struct Unpacked {
  JKV_INLINE Bytes operator()(const Chunk &chunk, int row) const {
    return {load(chunk.words + 2 * row * kLanes), load(chunk.words + (2 * row + 1) * kLanes)};
  }
};
template <>
constexpr bool kIsInMemory<Unpacked> = false;

// From the last word to the first, since the chunks may be widened copies in the same memory.
template <class Nibbles>
void unpack(Nibbles nibbles, const jkv::Field field, const Chunk *chunks, int count, Bytes *out, Chunk *copies) {
  for (int c = count - 1; c >= 0; c--) {
    const Chunk chunk = chunks[c];
    for (int word = field.words - 1; word >= 0; word--)
      chunk.prefetch(field.row + word), out[c * field.words + word] = nibbles(chunk, field.row + word);
    const uint32_t *words = reinterpret_cast<const uint32_t *>(out + c * field.words);
    copies[c] = {words, kLanes, words, 0, kLanes};
  }
}

// `multiply_keys`, for queries from `byte_query`.
template <int kQueries, class Nibbles>
JKV_INLINE void multiply_key_bytes(Nibbles nibbles, const jkv::Field field, Chunks chunks, const float *queries,
                                   Floats (*products)[kGroup]) {
  Chunk strip[kStrip];
  JKV_UNROLL for (int c = 0; c < kStrip; c++) strip[c] = chunks[c];
  const int run = kHasWideSums ? field.words : 4;  // words whose products fit one sum
  int first = field.row;
  JKV_UNROLL for (int i = 0; i < kStrip * kQueries; i++) products[i / kQueries][i % kQueries] = Floats{};
  do {
    Ints sums[kStrip][kQueries] = {};
    for (int row = first; row < min(first + run, field.row + field.words); row++, queries += 2 * kGroup)
      JKV_UNROLL for (int c = 0; c < kStrip; c++) {
        if (kIsInMemory<Nibbles> && c * kLanes % 16 == 0) strip[c].prefetch(row);
        const Bytes levels = nibbles(strip[c], row);
        JKV_UNROLL for (int i = 0; i < 2 * kQueries; i++) {
          const int nibble = i / kQueries, g = i % kQueries;
          sums[c][g] = add_bytes(sums[c][g], levels.of[nibble], (Words)filled(queries[nibble * kGroup + g]));
        }
      }
    JKV_UNROLL for (int c = 0; c < kStrip; c++) {
      JKV_UNROLL for (int g = 0; g < kQueries; g++) {
        const Floats own = to_floats(byte_sums(sums[c][g]));
        products[c][g] = kHasWideSums ? own : own + products[c][g];
      }
    }
  } while (!kHasWideSums && (first += run) < field.row + field.words);
}

// Turns query g's weights for a run of chunks into bytes, each lane with all four of its quad, and gives their unit.
// Each weight is rounded at another threshold, so that a flat tail of small ones keeps its sum.
// A NaN is lost here, and reaches the output through the levels' offset.
JKV_INLINE Floats byte_weights(Floats (*weights)[kGroup], int g) {
  Floats top = {};
  JKV_UNROLL for (int c = 0; c < kByteRun; c++) top = max(top, weights[c][g]);
  top = over_quads(top, [](Floats a, Floats b) { return max(a, b); }, Lanes{});
  const Floats unit = max(top * (1.f / 255), filled(0x1p-122f)), steps = 1 / unit;
  const Floats thresholds = to_floats(lane_numbers(Lanes{}) % 4) * 0.25f - 0.5f;
  JKV_UNROLL for (int c = 0; c < kByteRun; c++) {
    const Floats threshold = thresholds + (c * 5 % kByteRun + 0.5f) / (4 * kByteRun);
    const Floats whole = (weights[c][g] * steps + threshold) + 0x1.8p23f;
    weights[c][g] = (Floats)look_up_bytes((Words)whole, 0x0C080400 | Words{});
  }
  return unit * ValueNibbles::kWorth;
}

// `multiply_values` for one run and `kWords` words. `weighted` has a vector for each word, nibble and query, in which
// lane j of every quad has a share of the element in byte j.
template <int kQueries, int kWords, class Nibbles>
JKV_INLINE void add_run(Nibbles nibbles, int row, Chunks run, int count, const Floats (*weights)[kGroup],
                        const Floats *units, Floats *weighted) {
  Ints sums[2 * kWords][kQueries] = {};
  for (int c = 0; c < count; c++) {
    const Chunk chunk = run[c];
    JKV_UNROLL for (int word = 0; word < kWords; word++) {
      if (kIsInMemory<Nibbles>) chunk.prefetch(row + word);
      const Bytes levels = nibbles(chunk, row + word);
      JKV_UNROLL for (int i = 0; i < 2 * kQueries; i++) {
        Ints &sum = sums[2 * word + i % 2][i / 2];
        sum = add_bytes(sum, (Words)weights[c][i / 2], levels.of[i % 2]);
      }
    }
  }
  JKV_UNROLL for (int g = 0; g < kQueries; g++) {
    const Floats unit = units[g];
    JKV_UNROLL for (int i = 0; i < 2 * kWords; i++) weighted[i * kGroup + g] += to_floats(byte_sums(sums[i][g])) * unit;
  }
}

template <int kQueries, class Nibbles>
void multiply_value_bytes(Nibbles nibbles, const jkv::Field field, const Chunk *chunks, int count,
                          const Floats (*weights)[kGroup], const Floats (*units)[kGroup], Floats *weighted) {
  constexpr int kWords = kStrip / 2;
  for (int first = 0; first < count; first += kByteRun, units++) {
    auto add = [&](auto words, int word) {
      add_run<kQueries, words>(nibbles, field.row + word, chunks + first, min(kByteRun, count - first), weights + first,
                               *units, weighted + 2 * word * kGroup);
    };
    for (int word = 0; word + kWords <= field.words; word += kWords) add(std::integral_constant<int, kWords>{}, word);
    if (field.words % kWords) add(std::integral_constant<int, 1>{}, field.words - 1);
  }
}
#endif

}  // namespace
