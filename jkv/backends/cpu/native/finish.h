// The last phase, once nothing reads the cache any more: it merges the splits, and writes the new tokens.
#pragma once

#include "basis.h"
#include "numbers.h"

namespace {

// For one block and head.
class Finisher {
 public:
  Finisher(const jkv::Job &job, Arena &memory)
      : job_(job), g_(job.geometry), vector_(memory.take<float>(max(g_.key_dim, g_.values().dim))) {}

  void run(int64_t head) {
    for (int split = 1; split < job_.splits; split++)
      for (int i = 0; i < g_.queries(); i++) merge(job_.of_split(split), head * g_.queries() + i);
    for (int token = 0, count = g_.writes ? job_.count(head / g_.heads) : 0; token < count; token++) write(head, token);
  }

 private:
  void merge(const jkv::Partial &other, size_t at) const {
    const jkv::Partial &result = job_.result;
    const float peak = max(result.peak[at], other.peak[at]);
    const float own = exp_of(filled(result.peak[at] - peak))[0], share = exp_of(filled(other.peak[at] - peak))[0];
    const int dim = g_.values().dim;
    float *out = result.weighted + at * dim;
    set_each(out, dim, [=](auto a, auto b) { return a * own + b * share; }, out, other.weighted + at * dim);
    result.total[at] = result.total[at] * own + other.total[at] * share, result.peak[at] = peak;
  }

  // In order, so that of the tokens that share a cell the last one stays.
  void write(size_t head, int token) const {
    const int slot = job_.first_slot(head / g_.heads) + token;
    if (uint32_t *column = job_.stored_record(head, slot)) {
      const uint32_t *record = job_.records + head * g_.words * g_.tokens + token;
      for (size_t word = 0; word < size_t(g_.words); word++) column[word * g_.tile] = record[word * g_.tokens];
    }
    for (int i = 0; i < g_.key_parts && g_.sample && slot % jkv::kRun == 0; i++)
      if (uint16_t *mean = job_.stored_mean(i, head, slot))
        __builtin_memcpy(mean, job_.mean(i, head, slot), g_.parts[i].dim * sizeof(uint16_t));
    if (job_.held_queries) {
      if (!load_query(job_, head, slot, vector_)) __builtin_memset(vector_, 0, g_.key_dim * sizeof(float));
      store_numbers(vector_, g_.key_dim, job_.held_queries, jkv::kBfloat16, place_of_query(g_, head, slot));
    }
    for (int i = 0; i < g_.part_count && (slot < g_.first || g_.recent_cells); i++) {
      load_new_token(job_, i, head, token, vector_);
      auto keep = [&](Copy copy) { store_numbers(vector_, g_.parts[i].dim, copy.array, g_.parts[i].dtype, copy.at); };
      if (slot < g_.first) keep(Copy::among_first(job_, i, head, slot));
      if (g_.recent_cells) keep(Copy::among_recent(job_, i, head, slot));
    }
  }

  const jkv::Job &job_;
  const jkv::Geometry &g_;
  float *vector_;
};

}  // namespace
