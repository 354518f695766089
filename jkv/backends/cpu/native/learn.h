// A run's key mean and a key's hints, as in jkv/calibration/learning.py. Each class serves one block and head.
#pragma once

#include "basis.h"
#include "numbers.h"

namespace {

constexpr float kHuge = 1e15f;

// How many stored tokens are encoded again.
int resumed(const jkv::Job &job, int64_t block, int count) {
  const int size = job.geometry.sample, first = job.first_slot(block), stored = first % jkv::kRun;
  return stored < size && stored + count >= size && job.oldest_exact[block] <= first - stored ? stored : 0;
}

class RunMean {
 public:
  RunMean(const jkv::Job &job, Arena &memory) : job_(job) {
    for (float **vector : {&key_, &total_, &squares_}) *vector = memory.take<float>(job.geometry.key_dim);
  }

  // Of one part of the keys from the slot `start` on, in a row that ends at `end`.
  void learn(int part, size_t head, int start, int end, uint16_t *bits) const {
    const Basis basis = Basis::of(job_, job_.geometry.parts[part], head);
    const int dim = basis.dim, size = job_.geometry.sample;
    const bool is_complete = size > 1 && start + size <= end;
    const int low = is_complete ? max(start, 1) : start, count = start + (is_complete ? size : 1) - low;
    __builtin_memset(total_, 0, dim * sizeof(float)), __builtin_memset(squares_, 0, dim * sizeof(float));
    for (int slot = low; slot < low + count; slot++) {
      load_token(job_, part, head, slot, key_);
      basis.calibrate(key_, key_);
      set_each(total_, dim, [](auto sum, auto x) { return sum + x; }, total_, key_);
      set_each(squares_, dim, [](auto sum, auto x) { return sum + x * x; }, squares_, key_);
    }
    for (int e = 0; e < dim; e++) {
      const float mean = total_[e] / count, variance = max(squares_[e] / count - mean * mean, 0.f);
      const float doubt = count > 1 ? variance * 2 / count : 0;
      key_[e] = mean * mean > (count > 1 ? doubt : 36) && __builtin_fabsf(mean) < kHuge ? mean - doubt / mean : 0;
    }
    basis.rotate(key_, key_);
    round_numbers(key_, dim, jkv::kBfloat16);
    store_numbers(key_, dim, bits, jkv::kBfloat16, 0);
  }

 private:
  const jkv::Job &job_;
  float *key_, *total_, *squares_;
};

// The newest queries of a run, in the basis of one part's codes.
class Hints {
 public:
  Hints(const jkv::Job &job, Arena &memory) : job_(job), g_(job.geometry), query_(memory.take<float>(g_.key_dim)) {
    for (float *&query : turned_) query = memory.take<float>(g_.key_dim);
  }

  void clear() { __builtin_memset(is_there_, 0, sizeof is_there_); }

  void add(const jkv::Part &part, size_t head, int slot) {
    const int at = slot % jkv::kHints;
    if (!(is_there_[at] = load_query(job_, head, slot, query_))) return;
    Basis::of(job_, part, head).query(query_ + part.start, turned_[at]);
    const float size = sizes_[at] = dot(turned_[at], turned_[at], part.dim) / part.dim;
    is_there_[at] = size > 0 && size < kHuge;
  }

  // Gives the directions for the key at the newest slot, and how many there are. Each has room for `stride` floats.
  int directions(int dim, int slot, float *out, int stride) const {
    const float *found[jkv::kHints];
    int count = 0;
    float sizes[jkv::kHints], total = 0, squares = 0;
    for (int age = 0; age < min(g_.hints, slot % jkv::kRun + 1); age++)
      if (const int at = (slot - age) % jkv::kHints; is_there_[at])
        total += sizes[count] = sizes_[at], found[count++] = turned_[at];
    if (!is_there_[slot % jkv::kHints]) return 0;
    for (int i = 0; i < count; i++)
      for (int j = 0; j <= i; j++) {
        const float share = (i == j ? sizes[i] : dot(found[i], found[j], dim) / dim) / total;
        squares += (i == j ? 1 : 2) * share * share;
      }
    const float rest = total > sizes[0] ? max(1 - __builtin_sqrtf(squares), 0.f) + 0.025f : 0.5f;
    const float weight = __builtin_sqrtf(0.5f / (rest * total));
    for (int i = 0; i < count; i++) set_each(out + i * stride, dim, [=](auto x) { return x * weight; }, found[i]);
    return count;
  }

 private:
  const jkv::Job &job_;
  const jkv::Geometry &g_;
  float *query_, *turned_[jkv::kHints], sizes_[jkv::kHints];
  bool is_there_[jkv::kHints] = {};
};

}  // namespace
