// Arrays of float32, bfloat16 or float16: the queries, the new tokens and the exact copies.
#pragma once

#include "codecs.h"

namespace {

// Calls `use(first, count)` for each run of lanes. Only for the last is `count` no constant.
template <class Use>
JKV_INLINE void each_vector(int size, Use use) {
  int e = 0;
  for (; e + kLanes <= size; e += kLanes) use(e, std::integral_constant<int, kLanes>{});
  if (e < size) use(e, size - e);
}

// The bit patterns of numbers that a dtype holds exactly.
JKV_INLINE Words bits_of(Floats x, jkv::Kind dtype) {
  return dtype == jkv::kFloat32 ? (Words)x : dtype == jkv::kBfloat16 ? (Words)x >> 16 : Float16::code_of(x);
}

void load_numbers(const void *array, jkv::Kind dtype, size_t at, int size, float *out) {
  if (dtype == jkv::kFloat32) return (void)__builtin_memcpy(out, static_cast<const float *>(array) + at, size * 4);
  each_vector(size, [&](int e, auto count) {
    Halves halves = {};
    __builtin_memcpy(&halves, static_cast<const uint16_t *>(array) + at + e, count * 2);
    const Words bits = widened(halves);
    const Floats x = dtype == jkv::kBfloat16 ? Bfloat16{}(bits, 0) : Float16{}(bits, 0);
    __builtin_memcpy(out + e, &x, count * 4);
  });
}

void store_numbers(const float *numbers, int size, void *array, jkv::Kind dtype, size_t at) {
  if (dtype == jkv::kFloat32) return (void)__builtin_memcpy(static_cast<float *>(array) + at, numbers, size * 4);
  each_vector(size, [&](int e, auto count) {
    Floats x = {};
    __builtin_memcpy(&x, numbers + e, count * 4);
    const Halves halves = __builtin_convertvector(bits_of(x, dtype), Halves);
    __builtin_memcpy(static_cast<uint16_t *>(array) + at + e, &halves, count * 2);
  });
}

// To the nearest in a narrower dtype, as in spec/format.py.
void round_numbers(float *numbers, int size, jkv::Kind dtype) {
  const float largest = dtype == jkv::kBfloat16 ? 0x1.fep127f : 65504;
  each_vector(size, [&](int e, auto count) {
    Floats x = {};
    __builtin_memcpy(&x, numbers + e, count * 4);
    const Floats own = magnitude(x), in_range = own > largest ? with_sign(filled(largest), (Words)x) : x;
    x = own < __builtin_inff() ? round_to(in_range, dtype) : x == x ? x : filled(__builtin_nanf(""));
    __builtin_memcpy(numbers + e, &x, count * 4);
  });
}

// One part of a new token, rounded to its logical dtype. `head` counts through all the blocks.
void load_new_token(const jkv::Job &job, int index, size_t head, int token, float *out) {
  const jkv::Geometry &g = job.geometry;
  const jkv::Part &part = g.parts[index];
  const size_t vector = (head / g.heads * g.tokens + token) * g.heads + head % g.heads;
  load_numbers(job.tokens[index], part.given, vector * part.dim, part.dim, out);
  if (part.dtype != jkv::kFloat32 && part.dtype != part.given) round_numbers(out, part.dim, part.dtype);
}

// Where one part of a slot's exact copy lies, as in cache/exact.py.
struct Copy {
  void *array;
  size_t at;

  static Copy among_first(const jkv::Job &job, int index, size_t head, int slot) {
    const jkv::Geometry &g = job.geometry;
    const size_t cell = size_t(job.first_owner(head / g.heads)) * g.first + slot;
    return {job.first[index], (cell * g.heads + head % g.heads) * g.parts[index].dim};
  }

  static Copy among_recent(const jkv::Job &job, int index, size_t head, int slot) {
    const jkv::Geometry &g = job.geometry;
    const size_t cell = head / g.heads * g.recent_cells + slot % g.recent_cells;
    return {job.recent[index], (cell * g.heads + head % g.heads) * g.parts[index].dim};
  }
};

// One part of a token that is new, or that has an exact copy.
void load_token(const jkv::Job &job, int index, size_t head, int slot, float *out) {
  const jkv::Geometry &g = job.geometry;
  if (const int first = job.first_slot(head / g.heads); slot >= first)
    return load_new_token(job, index, head, slot - first, out);
  const Copy copy = (slot < g.first ? Copy::among_first : Copy::among_recent)(job, index, head, slot);
  load_numbers(copy.array, g.parts[index].dtype, copy.at, g.parts[index].dim, out);
}

void load_new_query(const jkv::Job &job, size_t head, int token, int member, float *out) {
  const jkv::Geometry &g = job.geometry;
  const size_t vector = ((head / g.heads * g.tokens + token) * g.heads + head % g.heads) * g.group + member;
  load_numbers(job.new_queries, g.query_dtype, vector * g.key_dim, g.key_dim, out);
}

size_t place_of_query(const jkv::Geometry &g, size_t head, int slot) {
  return ((head / g.heads * g.recent_cells + slot % g.recent_cells) * g.heads + head % g.heads) * g.key_dim;
}

// That which a row remembers of a new or recent token, if it has one. The heads of a group take turns.
bool load_query(const jkv::Job &job, size_t head, int slot, float *out) {
  const jkv::Geometry &g = job.geometry;
  const int first = job.first_slot(head / g.heads);
  if (slot < first ? slot < job.oldest_exact[head / g.heads] : !g.teaches) return false;
  if (slot < first) return load_numbers(job.held_queries, jkv::kBfloat16, place_of_query(g, head, slot), g.key_dim, out), true;
  load_new_query(job, head, slot - first, slot % g.group, out);
  if (g.query_dtype != jkv::kBfloat16) round_numbers(out, g.key_dim, jkv::kBfloat16);
  return true;
}

}  // namespace
