// The kernel's job: to encode some new tokens, attend, and write them, or any part of that. ../job.py builds it.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace jkv {

// Geometry arrives as bytes. ../geometry.py lists the same members in the same order.

enum Kind : int32_t { kFloat32, kBfloat16, kFloat16, kFp8, kSigned, kTable, kAffine };

// Element e lies in word `row + e % words`, at bit `e / words * width`.
struct Field {
  int32_t row, words, width;
};

constexpr int kTrials = 16, kRounds = 8;             // as in encodings/rotated_int.py
constexpr int kRun = 128, kHints = 4, kSamples = 4;  // as in calibration/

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
  Kind given;          // the dtype of the new tokens
  float offset;
  float multipliers[kTrials];  // of kSigned
  float table[256];            // of kTable: each code's level
};

// Where a row has its tiles, or its runs' means, as in cache/addressing.py.
struct Addressing {
  int32_t count;       // of an owner
  int32_t kept, ring;  // of a contiguous row; the latter is 0 unless it is a ring
  int32_t per_page;    // 0 for contiguous rows
};

struct Geometry {
  int32_t owners, heads, words, tile;  // with `tiles.count`, the shape of the codes
  Addressing tiles, runs;
  int32_t blocks, columns;      // the latter of the page table
  int32_t query_tokens, group;  // a head has `query_tokens * group` queries that attend
  Kind query_dtype;
  int32_t tokens, writes;  // how many new ones a block has, and whether they go into the cache or are only decoded
  int32_t floats;
  int32_t keep, span;              // of the retention
  int32_t first, recent_cells;     // of the exact tokens
  int32_t sample, hints, teaches;  // the first is 0 unless the keys calibrate themselves
  int32_t is_lossy, coded_from;    // the latter is the first slot whose query sees a code
  float value_error;
  int32_t key_dim, key_parts, part_count, value_part;
  Part parts[2];

  int32_t queries() const { return query_tokens * group; }
  const Part &values() const { return parts[value_part]; }
  int32_t new_runs() const { return tokens / kRun + 2; }
  int32_t noise_size() const { return 2 * kSamples * key_dim + values().dim + 4; }
};

// Attention over some of the tokens, as in ../../interface.py.
struct Partial {
  float *weighted, *total, *peak;  // [blocks, heads, queries]
};

struct Job {
  Geometry geometry;
  const float *signs;                 // of the rotation, as many as the longest part has elements
  const float *key_mean, *key_scale;  // [blocks, heads, key_dim] if the keys are rotated
  const float *directions[kHints];    // the same: the queries' mean and axes
  const int32_t *owners, *oldest_exact, *table;  // [blocks], and [blocks, columns]
  const float *scale;

  const void *queries;                     // [blocks, heads, queries, key_dim], in the true basis
  const float *softcap;                    // 0 is none
  const float *sinks;                      // [heads, queries]; -inf for none
  const int32_t *low, *high, *end;         // [blocks, query_tokens]: a `Visible`, which takes in the new tokens
  const float *float_keys, *float_values;  // [blocks, heads, floats, dim]: further tokens
  const int32_t *seen;                     // [blocks, queries, floats]

  const void *tokens[2];    // for each part, [blocks, tokens, heads, dim]
  const int32_t *slots;     // [blocks, tokens]: consecutive, and then -1
  const void *new_queries;  // [blocks, tokens, heads, group, key_dim], if there is a group

  uint32_t *codes;
  void *first[2], *recent[2];  // for each part, [owners or blocks, cells, heads, dim]
  uint16_t *means[2];          // for each part of a key, [runs, heads, dim]
  uint16_t *held_queries;      // [blocks, cells, heads, key_dim]
  float *noise;                // [blocks, heads, noise_size]

  Partial result;     // which is that of the first split until the last phase
  float *decoded[2];  // like `tokens`

  uint32_t *records;    // [blocks, heads, words, tokens]: those of the new tokens
  uint16_t *new_means;  // [blocks, heads, new_runs, key_dim]: of the runs that begin among them
  int32_t splits;       // runs of the tokens that are attended to apart
  float *later_splits;  // room for their partials

  Partial of_split(int split) const;
  int64_t floats_of_a_split() const;
  // The slot of a block's first new token, or one past any slot.
  int32_t first_slot(int64_t block) const {
    return geometry.tokens && slots[block * geometry.tokens] >= 0 ? slots[block * geometry.tokens] : INT32_MAX;
  }
  // How many of its new tokens are no padding.
  int count(int64_t block) const;
  // The flat index of a block's logical tile or run; -1 if it has none.
  int64_t find(const Addressing &addressing, int64_t block, int logical) const;
  // These count `head` through all the blocks, and give null for a slot that has no place.
  uint32_t *stored_record(int64_t head, int slot) const;
  uint16_t *stored_mean(int part, int64_t head, int slot) const;
  // The same, but also of a run that begins among the new tokens, and never null.
  uint16_t *mean(int part, int64_t head, int slot) const;
  int64_t first_owner(int64_t block) const;
};

struct Buffer {
  void *data;
  size_t bytes;
};

// The bytes of a job's geometry, and a buffer for each of its arrays, in their order. Any further ones are ignored.
struct Call {
  const void *geometry;
  size_t geometry_bytes;
  const Buffer *buffers;
  size_t buffer_count;
};

// One thread's memory, or a job's, aligned to 64 bytes.
class Scratch {
 public:
  ~Scratch();
  void *at_least(size_t bytes);

 private:
  void *data_ = nullptr;
  size_t bytes_ = 0;
};

// Fills in the job, or says what is wrong. After this, no index that the kernel computes is out of bounds.
const char *prepare(Job &job, const Call &call, int threads, Scratch &memory);

// A job falls into phases, and each into items that threads take in any order. An item has one block and head. One of
// attention also has one split, and this many queries at most.
enum Phase { kEncode, kAttend, kFinish, kPhases };
constexpr int kItemQueries = 64;
constexpr int kLeastSplit = 512;  // tokens
int64_t count_items(const Job &job, int phase);

// path.cc is compiled once for each of these.
struct Path {
  const char *name;
  void (*run[kPhases])(const Job &, int64_t item, Scratch &);
};

const Path &current_path();

}  // namespace jkv

#define JKV_EXPORT extern "C" __attribute__((visibility("default")))

// The name of the path in use, which at first is the fastest that this processor has.
JKV_EXPORT const char *jkv_path();
// Switches to a path, if this processor has it.
JKV_EXPORT bool jkv_use_path(const char *name);
