// The two jobs of the kernel: attention, and encoding. ../jobs.py builds their arrays.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace jkv {

// Geometry and Grid arrive as bytes. ../geometry.py lists the same members in the same order.

enum Kind : int32_t { kFloat32, kBfloat16, kFloat16, kFp8, kSigned, kTable, kAffine };

// Element e lies in word `row + e % words`, at bit `e / words * width`.
struct Field {
  int32_t row, words, width;
};

// A vector in a token's record. It decodes to `(level + offset) * gain`.
struct Part {
  Kind kind;
  int32_t dim;
  int32_t start;        // where in the key it begins; -1 for a value that is no part of the key
  int32_t is_rotated;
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
  int32_t blocks, queries, visits, floats;
  int32_t keep, first_coded;  // of the retention, and past the exact first tokens
  int32_t splits;             // runs of the tokens that are attended to apart
  int32_t key_dim, key_parts;
  Part keys[2], values;
};

struct Attention {
  Geometry geometry;
  const uint32_t *codes;
  const int32_t *tiles, *skip;  // [blocks, visits] and [blocks]
  const float *queries;         // [blocks, heads, queries, key_dim], in the true basis
  const int32_t *low, *high;    // [blocks, queries]
  const float *softcap;         // 0 for none
  const float *signs;           // of the rotation, as many as the longer of a key and a value has elements
  const float *key_mean, *key_scale;  // [blocks, heads, key_dim] if the keys are rotated
  const float *float_keys, *float_values;  // [blocks, heads, floats, dim]
  const int32_t *seen;                     // [blocks, queries, floats]
  const float *sinks;                      // [blocks, heads, queries]; -inf for none
  float *weighted, *total, *peak;          // [splits, blocks, heads, queries]
};

constexpr int kTrials = 16, kDirections = 4;

// What `RotatedInt` rounds to, and how many vectors there are.
struct Grid {
  int32_t blocks, tokens, heads, dim, bits;
  int32_t statistics;  // 0, or the key's mean and scale followed by some directions
  int32_t rounds;      // of refinement
  float multipliers[kTrials];
};

struct Encoding {
  Grid grid;
  const float *vectors;      // [blocks, tokens, heads, dim], in the true basis
  const float *signs;        // [dim]
  const float *calibration;  // [blocks, heads, statistics, dim]
  int32_t *codes, *gains;    // for each element, and for each vector
};

// An array of 4-byte numbers.
struct Buffer {
  void *data;
  size_t size;
};

// The bytes of a job's first member, and a buffer for each of its pointers, in their order.
struct Call {
  const void *description;
  size_t description_bytes;
  const Buffer *buffers;
  size_t buffer_count;
};

// Fills in the job, or says what is wrong. After this, no index that the kernel computes is out of bounds.
const char *prepare(Attention &job, const Call &call);
const char *prepare(Encoding &job, const Call &call);

// A job falls into items that threads take in any order. Each has one block and head. One of attention also has one
// split, and this many queries at most.
constexpr int kItemQueries = 64;
int64_t count_items(const Attention &job);
int64_t count_items(const Encoding &job);

// One thread's memory, aligned to 64 bytes.
class Scratch {
 public:
  ~Scratch();
  void *at_least(size_t bytes);

 private:
  void *data_ = nullptr;
  size_t bytes_ = 0;
};

// path.cc is compiled once for each of these.
struct Path {
  const char *name;
  void (*attend)(const Attention &, int64_t item, Scratch &);
  void (*encode)(const Encoding &, int64_t item, Scratch &);
};

inline void run_item(const Path &path, const Attention &job, int64_t item, Scratch &scratch) {
  path.attend(job, item, scratch);
}
inline void run_item(const Path &path, const Encoding &job, int64_t item, Scratch &scratch) {
  path.encode(job, item, scratch);
}

const Path &current_path();

}  // namespace jkv

#define JKV_EXPORT extern "C" __attribute__((visibility("default")))

// The name of the path in use, which at first is the fastest that this processor has.
JKV_EXPORT const char *jkv_path();
// Switches to a path, if this processor has it.
JKV_EXPORT bool jkv_use_path(const char *name);
