// Finds a block's tokens in the tiles, and decodes those that no codec can feed straight into a product.
#pragma once

#include "codecs.h"

namespace {

using jkv::Part;

// The records of up to one vector of consecutive tokens.
struct Chunk {
  const uint32_t *words;
  ptrdiff_t stride;     // from one word of a record to the next
  const uint32_t *soon;  // another chunk's, to fetch from memory while this one is in use
  int slot, count;

  JKV_INLINE Words word(int row) const { return load(words + row * stride); }
  JKV_INLINE void prefetch(int row) const { __builtin_prefetch(soon + row * stride, 0, 2); }

  // The 16-bit scale at an index, in the low bits.
  JKV_INLINE Words scale(int index) const { return word(index / 2) >> (index % 2 * 16); }

  JKV_INLINE Floats gain(const Part &part) const {
    if (!part.has_gain) return filled(1);
    prefetch(part.first_scale / 2);
    return Bfloat16{}(scale(part.first_scale), 0);
  }

  // The scale at an index, for a part whose scales have its logical dtype.
  JKV_INLINE Floats number(const Part &part, int index) const {
    int at = part.first_scale + (part.dtype == jkv::kFloat32 ? 2 * index : index);
    prefetch(at / 2);
    if (part.dtype == jkv::kFloat32) return (Floats)((scale(at) & 0xFFFF) | scale(at + 1) << 16);
    return part.dtype == jkv::kBfloat16 ? Bfloat16{}(scale(at), 0) : Float16{}(scale(at), 0);
  }
};

// Chunks of one stride, so that a loop over them finds a word's place once.
class Chunks {
 public:
  JKV_INLINE Chunks(const Chunk *list) : list_(list), stride_(list->stride) {}
  JKV_INLINE Chunk operator[](int c) const { return {list_[c].words, stride_, list_[c].soon, 0, 0}; }

 private:
  const Chunk *list_;
  ptrdiff_t stride_;
};

struct Range {
  int begin, end;
};

// Walks through one head's tokens in two ranges of slots: the kept ones, and the others.
class Walk {
 public:
  Walk(const jkv::Job &job, int block, int head, Range kept, Range others)
      : job_(job), g_(job.geometry), block_(block), head_(head), start_(job.first_slot(block)), rest_(kept), next_(others) {}

  // Copies lie as in a tile, and so have the stride of the other chunks.
  static int stride(const jkv::Geometry &g) { return max(g.tile, kLanes); }
  static size_t place_of_copy(const jkv::Geometry &g, int chunk) {
    const int abreast = stride(g) / kLanes;
    return size_t(chunk / abreast) * g.words * stride(g) + chunk % abreast * kLanes;
  }

  // Lists up to `most` more chunks, and says how many. `spare` has room for as many copies of a chunk.
  int take(Chunk *chunks, int most, uint32_t *spare) {
    int count = 0;
    while (count < most && !is_done()) {
      if (g_.tile == 1 && g_.words >= kLanes && range_.begin >= g_.keep && stored_end() - range_.begin >= kLanes) {
        chunks[count] = transposed(spare + place_of_copy(g_, count)), count++;
        continue;
      }
      Run run = run_at(range_.begin);
      if (run.count < kLanes || run.lane % kLanes || run.stride != stride(g_)) {
        chunks[count] = gathered(run, spare + place_of_copy(g_, count)), count++;
        continue;
      }
      for (; run.count >= kLanes && count < most; run.count -= kLanes, run.words += kLanes, range_.begin += kLanes)
        chunks[count++] = {run.words, run.stride, run.words, range_.begin, kLanes};
    }
    return count;
  }

 private:
  // Tokens whose records lie side by side, in a tile or among the new ones.
  struct Run {
    const uint32_t *words;
    int stride, lane, count;
  };

  bool is_done() {
    if (range_.begin < range_.end) return false;
    if (rest_.begin >= rest_.end) rest_ = next_, next_ = {0, 0};
    // A chunk's keys must have one mean.
    range_ = {rest_.begin, g_.sample ? min(rest_.end, (rest_.begin / jkv::kRun + 1) * jkv::kRun) : rest_.end};
    rest_.begin = range_.end;
    return range_.begin >= range_.end;
  }

  Run run_at(int slot) const {
    if (slot >= start_) {
      const uint32_t *words = job_.records + (size_t(block_) * g_.heads + head_) * g_.words * g_.tokens;
      return {words + (slot - start_), g_.tokens, 0, range_.end - slot};
    }
    const int lane = slot % g_.tile;
    return {tile_at(slot / g_.tile) + lane, g_.tile, lane, min(g_.tile - lane, stored_end() - slot)};
  }

  // Only a row with a fault lacks one.
  const uint32_t *tile_at(int logical) const {
    return job_.codes + (max<int64_t>(job_.find(g_.tiles, block_, logical), 0) * g_.heads + head_) * g_.words * g_.tile;
  }

  int stored_end() const { return min(range_.end, start_); }

  // In pages of one token, a record's words lie side by side.
  Chunk transposed(uint32_t *copy) {
    const int slot = exchange(range_.begin, range_.begin + kLanes), words = g_.words;
    const uint32_t *records[kLanes];
    for (int lane = 0; lane < kLanes; lane++) records[lane] = tile_at(slot + lane);
    for (int lane = kAhead; lane < min(kAhead + kLanes, stored_end() - slot); lane++)
      prefetch({tile_at(slot + lane), 1, 0, 1});
    for (int next = 0; next < words; next += kLanes) {
      const int row = min(next, words - kLanes);
      Floats square[kLanes];
      JKV_UNROLL for (int lane = 0; lane < kLanes; lane++) square[lane] = (Floats)load(records[lane] + row);
      transpose(square);
      __builtin_memcpy(copy + row * kLanes, square, sizeof square);
    }
    return {copy, kLanes, copy, slot, kLanes};
  }

  // The lanes beside a short run may be stale NaN, or past the end of the codes, so it moves to where they are zeros.
  // Small pages share a chunk, and in a larger tile the next one begins at a whole vector.
  Chunk gathered(Run run, uint32_t *copy) {
    const int slot = range_.begin, words = g_.words;
    const int count = min(range_.end - slot, g_.tile < kLanes ? kLanes : kLanes - run.lane % kLanes);
    const ptrdiff_t step = stride(g_);
    for (int row = 0; count < kLanes && row < words; row++) __builtin_memset(copy + row * step, 0, sizeof(Words));
    for (int lane = 0; lane < count; lane += run.count) {
      if (lane) run = run_at(slot + lane);
      run.count = min(run.count, count - lane);
      if (g_.tile < kLanes && slot + lane + kAhead < range_.end) prefetch(run_at(slot + lane + kAhead));
      auto move = [&, stride = run.stride](int i, auto size) {
        uint32_t *to = copy + lane + i;
        const uint32_t *from = run.words + i;
        JKV_UNROLL for (ptrdiff_t row = 0; row < words; row++)
          __builtin_memcpy(to + row * step, from + row * stride, size * sizeof(uint32_t));
      };
      for (int i = 0; i + 4 <= run.count; i += 4) move(i, std::integral_constant<int, 4>{});
      for (int i = run.count / 4 * 4; i < run.count; i++) move(i, std::integral_constant<int, 1>{});
    }
    range_.begin += count;
    return {copy, step, copy, slot, count};
  }

  void prefetch(Run run) const {
    for (int i = 0; i < g_.words * g_.tile + 15; i += 16) __builtin_prefetch(run.words - run.lane + i);
  }

  static constexpr int kAhead = 16;  // tokens
  const jkv::Job &job_;
  const jkv::Geometry &g_;
  int block_, head_, start_;
  Range range_ = {0, 0}, rest_, next_;
};

// Whether `widen` can put codes of 2, 3, 5 or 6 bits into one field of 4 or 8: their fields' words must line up.
bool can_widen(const Part &part) {
  const jkv::Field &low = part.low, &high = part.high;
  if ((part.kind != jkv::kSigned && part.kind != jkv::kTable) || (low.width != 2 && low.width != 4)) return false;
  return high.width ? high.width < low.width && low.words * high.width == high.words * low.width : low.width == 2;
}

// Copies a chunk's codes to a field that is twice as wide as their low one.
void widen(const Part &part, const Chunk &chunk, Words *wide) {
  const jkv::Field &low = part.low, &high = part.high.width ? part.high : part.low;
  const int width = low.width, bits = width + part.high.width;
  const uint32_t ones = width == 2 ? 0x11111111 : 0x01010101;
  const uint32_t low_mask = ones * ((1 << width) - 1), high_mask = ones * ((1 << bits) - 1) & ~low_mask;
  const uint32_t signs = part.kind == jkv::kSigned ? ones << (bits - 1) : 0;
  auto merged = [&](Words low_bits, Words high_bits) {
    const Words codes = (low_bits & low_mask) | (high_bits & high_mask), sign = codes & signs;
    return codes | ((sign << (2 * width - bits + 1)) - sign);
  };
  for (int word = 0, shift = 0; word < low.words; shift += high.width)
    for (int row = high.row; row < high.row + high.words; row++, word++) {
      chunk.prefetch(low.row + word), chunk.prefetch(row);
      const Words low_bits = chunk.word(low.row + word), high_bits = chunk.word(row) >> shift;
      wide[word] = merged(low_bits, high_bits << width), wide[low.words + word] = merged(low_bits >> width, high_bits);
    }
}

// Where an element's bits lie in a record.
struct Place {
  int low_row, low_shift, high_row, high_shift, group;
};

void find_places(const Part &part, Place *places) {
  const jkv::Field &low = part.low, &high = part.high.width ? part.high : part.low;
  for (int e = 0; e < part.dim; e++)
    places[e] = {low.row + e % low.words, e / low.words * low.width, high.row + e % high.words,
                 e / high.words * high.width, part.kind == jkv::kAffine ? e / part.group_size : 0};
}

// Decodes some elements of some chunks, in any format, to `levels[element * element_step + chunk * chunk_step]`.
void decode(const Part &part, const Place *places, int elements, const Chunk *chunks, int count, Floats *levels,
            int element_step, int chunk_step) {
  auto each = [&](auto level) {
    for (int c = 0; c < count; c++) {
      const Chunk chunk = chunks[c];
      for (int e = 0; e < elements; e++) {
        const Place place = places[e];
        if (!place.low_shift) chunk.prefetch(place.low_row), chunk.prefetch(place.high_row);
        levels[e * element_step + c * chunk_step] = level(chunk, place);
      }
    }
  };
  auto with_own_codec = [&](auto codec) {
    each([&](const Chunk &chunk, const Place &place) { return codec(chunk.word(place.low_row), place.low_shift); });
  };
  if (with_codec(part, part.high.width ? 0 : part.low.width, with_own_codec)) return;

  const int low_width = part.low.width, bits = low_width + part.high.width;
  const uint32_t low_mask = (1u << low_width) - 1, high_mask = ((1u << bits) - 1) & ~low_mask;
  auto code = [=](const Chunk &chunk, const Place &place) {
    Words high = chunk.word(place.high_row) >> place.high_shift << low_width;
    return (chunk.word(place.low_row) >> place.low_shift & low_mask) | (high & high_mask);
  };
  if (part.kind == jkv::kAffine) {
    each([&](const Chunk &chunk, const Place &place) {
      Floats step = chunk.number(part, 2 * place.group), bias = chunk.number(part, 2 * place.group + 1);
      return round_to(round_to(to_floats((Ints)code(chunk, place)) * step, part.dtype) + bias, part.dtype);
    });
  } else if (part.kind == jkv::kSigned && (kLanes < 16 || bits > 4)) {
    each([&](const Chunk &chunk, const Place &place) { return signed_levels(code(chunk, place), 0, bits); });
  } else {
    each([&](const Chunk &chunk, const Place &place) { return look_up(part.table, code(chunk, place), bits); });
  }
}

}  // namespace
