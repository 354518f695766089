// Attention over the few tokens that a query sees as floats, as in backends/floats.py.
#pragma once

#include "basis.h"

namespace {

struct FloatTokens {
  int count, key_dim, value_dim;
  const float *keys, *values;
  float softcap;

  // Joins them, and a sink, to one query's attention so far. `scores` has room for `count + 2` floats.
  void add(const float *query, const int32_t *seen, float sink, Floats *scores, float *weighted, float &total,
           float &peak) const {
    const int vectors = ceil_div(count + 2, kLanes);
    float *each = reinterpret_cast<float *>(scores);
    for (int t = 0; t < vectors * kLanes; t++)
      each[t] = t < count && seen[t] ? dot(query, keys + size_t(t) * key_dim, key_dim) : 0;
    for (int i = 0; i < vectors; i++) scores[i] = capped(scores[i], softcap);

    // What came before, and the sink, take part as two more tokens.
    each[count] = peak, each[count + 1] = sink;
    for (int t = 0; t < count + 2; t++)
      if (t >= count || seen[t]) peak = max(peak, each[t]);
    for (int i = 0; i < vectors; i++) scores[i] = exp_of(-magnitude(scores[i] - peak));  // unseen ones may be above

    total = total * each[count] + each[count + 1];
    set_each(weighted, value_dim, [decay = each[count]](auto x) { return x * decay; }, weighted);
    for (int t = 0; t < count; t++) {
      if (!seen[t]) continue;
      total += each[t];
      set_each(
          weighted, value_dim, [w = each[t]](auto x, auto v) { return x + w * v; }, weighted,
          values + size_t(t) * value_dim);
    }
  }
};

}  // namespace
