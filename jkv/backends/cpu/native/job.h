// One call of the kernel: blocks of queries that attend to tiles of codes. backends/interface.py explains the arrays.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace jkv {

// The structures down to Geometry arrive as bytes. ../geometry.py lists the same members in the same order.

enum Kind : int32_t { kFloat32, kBfloat16, kFloat16, kFp8, kSigned, kTable, kAffine };

// Element e lies in word `row + e % words`, at bit `e / words * width`.
struct Field {
  int32_t row, words, width;
};

// A vector in a token's record. It decodes to `(level + offset) * gain`.
struct Part {
  Kind kind;
  int32_t dim;
  Field low, high;      // a code's bits; `high.width` is 0 if one field has them all
  int32_t first_scale;  // in 16-bit halves of the record
  int32_t has_gain;
  int32_t group_size;  // of kAffine
  Kind dtype;          // the logical one
  float offset;
  float table[256];  // of kTable: each code's level
};

struct Geometry {
  int32_t tiles, heads, words, tile;  // the shape of the codes
  int32_t blocks, queries, visits;
  int32_t keep, first_coded;  // of the retention, and past the exact first tokens
  int32_t splits;             // runs of the tokens that are attended to apart
  int32_t key_parts;
  Part keys[2], values;
};

struct Job {
  Geometry geometry;
  const uint32_t *codes;
  const int32_t *tiles, *skip;  // [blocks, visits] and [blocks]
  const float *vectors, *bias;  // [blocks, heads, queries], the vectors with the parts of a key side by side
  const int32_t *low, *high;    // [blocks, queries]
  const float *softcap;         // 0 for none
  float *weighted, *total, *peak;  // [splits, blocks, heads, queries]
};

// An array of 4-byte numbers. A job has one for each of its pointers, in their order.
struct Buffer {
  void *data;
  size_t size;
};
constexpr int kBuffers = 11;

// Fills in the job, or says what is wrong. After this, no index that the kernel computes is out of bounds.
const char *prepare(Job &job, const void *geometry, size_t geometry_bytes, const Buffer *buffers);

// A job falls into items that threads take in any order: one split, block and head, and this many queries at most.
constexpr int kItemQueries = 64;
int64_t count_items(const Job &job);

// attend.cc is compiled once for each of these.
struct Path {
  const char *name;
  size_t (*scratch_bytes)(const Job &);
  void (*attend)(const Job &, int64_t item, void *scratch);  // the scratch is aligned to 64 bytes
};

const Path &current_path();

}  // namespace jkv

#define JKV_EXPORT extern "C" __attribute__((visibility("default")))

// The name of the path in use, which at first is the fastest that this processor has.
JKV_EXPORT const char *jkv_path();
// Switches to a path, if this processor has it.
JKV_EXPORT bool jkv_use_path(const char *name);
