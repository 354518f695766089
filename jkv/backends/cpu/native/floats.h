// Attention over the few tokens that a query sees as floats, as in backends/floats.py.
#pragma once

#include "basis.h"
#include "numbers.h"

namespace {

// The exact copies, the new tokens that are seen as they are, the job's further floats, and the sinks.
class FloatTokens {
 public:
  FloatTokens(const jkv::Job &job, Arena &memory) : job_(job), g_(job.geometry), value_dim_(g_.values().dim) {
    most_ = g_.first + (g_.recent_cells ? g_.recent_cells + g_.tokens : 0);
    keys_ = memory.take<float>(size_t(most_) * g_.key_dim), values_ = memory.take<float>(size_t(most_) * value_dim_);
    slots_ = memory.take<int32_t>(most_), seen_ = memory.take<int32_t>(most_);
    scores_ = memory.take<Floats>(ceil_div(max(most_, g_.floats) + 2, kLanes));
  }

  // Those that any of a run of query tokens may see. Like `head`, they count through all the blocks.
  void load_copies(size_t head, size_t first_token, size_t last_token) {
    int begin = INT32_MAX, end = count_ = 0;
    for (size_t i = first_token; i <= last_token; i++)
      if (job_.end[i] > 0) begin = min(begin, job_.high[i]), end = max(end, job_.end[i]);
    for (int slot = 0; slot < min(g_.first, end); slot++) load_copy(head, slot);
    for (int slot = max(begin, g_.first); g_.recent_cells && slot < end && count_ < most_; slot++) load_copy(head, slot);
  }

  // Joins them to one query's attention so far.
  void add(const float *vector, size_t head, int query, jkv::Partial so_far) {
    const size_t block = head / g_.heads, token = block * g_.query_tokens + query / g_.group, at = head * g_.floats;
    const int low = job_.low[token], high = job_.high[token], end = job_.end[token];
    for (int i = 0; i < count_; i++) {
      const int slot = slots_[i];
      seen_[i] = slot < end && (slot >= low || slot < g_.keep) && (slot < g_.first || slot >= high);
    }
    add(vector, count_, keys_, values_, seen_, job_.sinks[head % g_.heads * g_.queries() + query], so_far);
    if (g_.floats)
      add(vector, g_.floats, job_.float_keys + at * g_.key_dim, job_.float_values + at * value_dim_,
          job_.seen + (block * g_.queries() + query) * g_.floats, -__builtin_inff(), so_far);
  }

 private:
  void load_copy(size_t head, int slot) {
    float *key = keys_ + size_t(count_) * g_.key_dim, *value = values_ + size_t(count_) * value_dim_;
    for (int i = 0; i < g_.part_count; i++)
      load_token(job_, i, head, slot, g_.parts[i].start < 0 ? value : key + g_.parts[i].start);
    if (g_.values().start >= 0) __builtin_memcpy(value, key + g_.values().start, value_dim_ * sizeof(float));
    slots_[count_++] = slot;
  }

  void add(const float *query, int count, const float *keys, const float *values, const int32_t *seen, float sink,
           jkv::Partial so_far) const {
    const int vectors = ceil_div(count + 2, kLanes);
    float *each = reinterpret_cast<float *>(scores_), *weighted = so_far.weighted;
    float total = *so_far.total, peak = *so_far.peak;
    for (int t = 0; t < vectors * kLanes; t++)
      each[t] = t < count && seen[t] ? dot(query, keys + size_t(t) * g_.key_dim, g_.key_dim) : 0;
    for (int i = 0; i < vectors; i++) scores_[i] = capped(scores_[i], *job_.softcap);

    // What came before, and the sink, take part as two more tokens.
    each[count] = peak, each[count + 1] = sink;
    for (int t = 0; t < count + 2; t++)
      if (t >= count || seen[t]) peak = max(peak, each[t]);
    for (int i = 0; i < vectors; i++) scores_[i] = exp_of(-magnitude(scores_[i] - peak));  // unseen ones may be above

    total = total * each[count] + each[count + 1];
    set_each(weighted, value_dim_, [decay = each[count]](auto x) { return x * decay; }, weighted);
    for (int t = 0; t < count; t++) {
      if (!seen[t]) continue;
      total += each[t];
      const float *value = values + size_t(t) * value_dim_;
      set_each(weighted, value_dim_, [w = each[t]](auto x, auto v) { return x + w * v; }, weighted, value);
    }
    *so_far.total = total, *so_far.peak = peak;
  }

  const jkv::Job &job_;
  const jkv::Geometry &g_;
  const int value_dim_;
  int most_, count_ = 0;  // of the copies
  float *keys_, *values_;
  int32_t *slots_, *seen_;
  Floats *scores_;
};

}  // namespace
