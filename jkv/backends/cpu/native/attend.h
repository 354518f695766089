// Attention of one item's queries, as a running softmax over a few hundred tokens at a time.
//
// Scores follow backends/scores.py.
#pragma once

#include <initializer_list>

#include "floats.h"
#include "nibbles.h"

namespace {

constexpr float kMasked = -1e38f;
// A turn's codes, and the next turn's as they arrive, stay in the second-level cache, and its scores in the first.
constexpr int kTurnBytes = 128 << 10, kMostChunks = 512 / kLanes;
// Up to this many queries, each group decodes for itself. More of them share one decoding.
constexpr int kMostDirectQueries = 8;

// How the products get at a part's levels.
struct Operand {
  const Part *part;
  bool is_direct;    // a codec feeds them; otherwise `decode` does
  bool is_widened;   // before the codec
  jkv::Field field;  // of what they read
  int seats;         // its elements, with padding up to whole strips
  Place *places;

  bool is_paired() const { return is_direct && takes_pairs(*part); }
  bool is_in_bytes() const { return is_direct && takes_bytes(*part, field.width); }
};

// Up to kGroup queries, and their running softmax.
struct Group {
  int size;
  float *queries[2];  // for each part of the key
  float offsets[2][kGroup], query_units[2][kGroup], bias[kGroup], peak[kGroup];
  float biases[kMostChunks][kGroup];  // with the products with each chunk's mean
  int low[kGroup], high[kGroup];
  Floats total[kGroup], scaled[kGroup];  // sums of the weights, plain and times the values' gains
  Floats decay;                          // what this turn shrinks earlier weights by; lane i is for query i % kGroup
  Floats weight_units[kMostChunks / kByteRun][kGroup];  // pairs have one for the whole turn
  Floats *weighted;
  Floats scores[kMostChunks][kGroup];  // which then become weights
};

class Attention {
 public:
  Attention(const jkv::Job &job, Arena &memory) : job_(job), g_(job.geometry), floats_(job, memory) {
    const int most_queries = min(g_.queries(), jkv::kItemQueries);
    int most_decoded = kMostChunks * kStrip;
    for (int i = 0; i <= g_.key_parts; i++) {
      const Part &part = i < g_.key_parts ? g_.parts[i] : g_.values();
      const bool is_widened = can_widen(part);
      jkv::Field field = is_widened ? jkv::Field{0, 2 * part.low.words, 2 * part.low.width} : part.low;
      const bool has_codec = (is_widened || !part.high.width) && with_codec(part, field.width, [](auto) {});
      const bool is_direct = has_codec && (most_queries <= kMostDirectQueries || takes_pairs(part));
      if (!is_direct) field = {0, part.dim, 32};
      int seats = ceil_div(field.words * (32 / field.width), kStrip) * kStrip;
      (i < g_.key_parts ? keys_[i] : values_) = {&part, is_direct, is_direct && is_widened,
                                                 field, seats,     memory.take<Place>(part.dim)};
      most_decoded = max(most_decoded, is_direct ? 2 * field.words * kMostChunks : part.dim * kStrip);
    }
    turn_chunks_ = max(min(kTurnBytes / (g_.words * 4 * kLanes), kMostChunks), kMostChunks / 2) / kByteRun * kByteRun;
    weighted_vectors_ = values_.seats * kGroup / (values_.is_in_bytes() ? 4 : kLanes);
    for (uint32_t *&spare : spare_)
      spare = memory.take<uint32_t>(Walk::place_of_copy(g_, turn_chunks_) + size_t(g_.words) * Walk::stride(g_));
    decoded_ = memory.take<Floats>(most_decoded), mean_ = memory.take<float>(g_.key_dim);
    for (float **each : {&queries_, &turned_}) *each = memory.take<float>(most_queries * g_.key_dim);
    of_means_ = memory.take<float>(has_value_means() ? most_queries * g_.values().dim : 0);
    groups_ = memory.take<Group>(ceil_div(most_queries, kGroup));
    for (int i = 0; i < ceil_div(most_queries, kGroup); i++) {
      float *queries[2] = {};
      for (int k = 0; k < g_.key_parts; k++) queries[k] = memory.take<float>(keys_[k].seats * kGroup);
      Floats *weighted = memory.take<Floats>(weighted_vectors_);
      if (groups_)
        groups_[i].queries[0] = queries[0], groups_[i].queries[1] = queries[1], groups_[i].weighted = weighted;
    }
  }

  void run(int64_t index) {
    auto next_digit = [&](int base) { return int(exchange(index, index / base) % base); };
    first_query_ = next_digit(ceil_div(g_.queries(), jkv::kItemQueries)) * jkv::kItemQueries;
    const int head = next_digit(g_.heads), split = next_digit(job_.splits);
    block_ = next_digit(g_.blocks), head_ = size_t(block_) * g_.heads + head;
    const int queries = count_queries(split);
    if (!queries) return;
    const Range seen = begin(queries);

    const Range kept = {g_.first, split == 0 ? min(g_.keep, seen.end) : 0};
    Walk walk(job_, block_, head, kept, share({max(seen.begin, max(g_.keep, g_.first)), seen.end}, split));
    Chunk lists[2][kMostChunks];
    for (int side = 0, count = walk.take(lists[0], turn_chunks_, spare_[0]); count; side ^= 1) {
      Chunk *chunks = lists[side], *following = lists[side ^ 1];
      int next_count = walk.take(following, turn_chunks_, spare_[side ^ 1]);
      for (int c = 0; c < min(count, next_count); c++) chunks[c].soon = following[c].words;
      for (int c = count; c % kStrip; c++) chunks[c] = chunks[c - 1];  // decoded, then ignored
      prefetch_means(following, next_count), find_biases(chunks, count, queries);
      for (int k = 0; k < g_.key_parts; k++) score(k, chunks, count);
      for (int i = 0; i < group_count_; i++) weigh(groups_[i], chunks, count);
      add_values(chunks, count);
      count = next_count;
    }
    finish(split, queries);
  }

 private:
  size_t first_result() const { return head_ * g_.queries() + first_query_; }
  size_t token_of(int query) const { return size_t(block_) * g_.query_tokens + (first_query_ + query) / g_.group; }

  // Padding at the end sees nothing, and gets its results at once.
  int count_queries(int split) const {
    const jkv::Partial out = job_.of_split(split);
    int count = min(g_.queries() - first_query_, jkv::kItemQueries);
    for (; count && !g_.floats && job_.end[token_of(count - 1)] <= 0; count--) {
      const size_t at = first_result() + count - 1;
      const float sink = split ? kMasked : job_.sinks[at % (size_t(g_.heads) * g_.queries())];
      __builtin_memset(out.weighted + at * g_.values().dim, 0, g_.values().dim * sizeof(float));
      out.total[at] = sink > kMasked, out.peak[at] = max(kMasked, sink);
    }
    return count;
  }

  // Sets the groups up, and gives the range that any of their queries sees.
  Range begin(int queries) {
    Range seen = {INT32_MAX, 0};
    group_count_ = ceil_div(queries, kGroup);
    if (has_value_means()) __builtin_memset(of_means_, 0, queries * g_.values().dim * sizeof(float));
    const int elements = queries * g_.key_dim;
    load_numbers(job_.queries, g_.query_dtype, first_result() * g_.key_dim, elements, queries_);
    set_each(queries_, elements, [scale = *job_.scale](auto x) { return x * scale; }, queries_);
    for (int i = 0; i < queries; i++) {
      Group &group = groups_[i / kGroup];
      const int g = i % kGroup;
      if (g == 0) {
        for (int k = 0; k < g_.key_parts; k++) __builtin_memset(group.queries[k], 0, keys_[k].seats * kGroup * 4);
        __builtin_memset(group.weighted, 0, weighted_vectors_ * sizeof(Floats));
      }
      group.size = g + 1, group.bias[g] = 0, group.peak[g] = kMasked;
      group.low[g] = job_.low[token_of(i)], group.high[g] = job_.high[token_of(i)];
      group.total[g] = group.scaled[g] = Floats{};
      if (group.high[g] > 0) seen = {min(seen.begin, group.low[g]), max(seen.end, group.high[g])};
      for (int k = 0; k < g_.key_parts; k++) {
        const Basis basis = Basis::of(job_, g_.parts[k], head_);
        float *turned = turned_ + i * g_.key_dim + g_.parts[k].start;
        group.bias[g] += basis.query(queries_ + i * g_.key_dim + g_.parts[k].start, turned);
        float sum = 0;
        each_seat(keys_[k], [&](int e, int seat) { sum += group.queries[k][seat * kGroup + g] = turned[e]; });
        const jkv::Field &field = keys_[k].field;
        group.query_units[k][g] = keys_[k].is_in_bytes() ? byte_query(group.queries[k], g, field.words, sum)
                                  : keys_[k].is_paired() ? pair_query(group.queries[k], g, field.words, 32 / field.width)
                                                         : 1;
        // Without an offset, a sum that overflowed must not turn the score into NaN.
        const float offset = g_.parts[k].offset - 8 * keys_[k].is_in_bytes();
        group.offsets[k][g] = offset ? offset * sum : 0;
      }
    }
    for (int i = 0; i <= g_.key_parts; i++)
      if (const Operand &each = i < g_.key_parts ? keys_[i] : values_; !each.is_direct)
        find_places(*each.part, each.places);
    return seen;
  }

  // One split's run of a range. It begins at a whole vector of every path.
  Range share(Range whole, int split) const {
    if (whole.begin >= whole.end) return {0, 0};
    const int splits = min(job_.splits, ceil_div(whole.end - whole.begin, jkv::kLeastSplit));
    auto bound = [&](int64_t i) {
      int64_t slot = whole.begin + (int64_t(whole.end) - whole.begin) * i / splits;
      return i >= splits ? whole.end : max(whole.begin, int(slot / 16 * 16));
    };
    return {bound(split), bound(split + 1)};
  }

  // A latent's values are keys, and so have their mean.
  bool has_value_means() const { return g_.sample && g_.values().start >= 0; }
  static bool begins_run(const Chunk *chunks, int c) { return !c || chunks[c].slot / jkv::kRun != chunks[c - 1].slot / jkv::kRun; }

  void prefetch_means(const Chunk *chunks, int count) const {
    for (int c = 0; g_.sample && c < count; c++)
      for (int k = 0; k < g_.key_parts && begins_run(chunks, c); k++) {
        const uint16_t *mean = job_.mean(k, head_, chunks[c].slot);
        for (int e = 0; e < g_.parts[k].dim; e += 32) __builtin_prefetch(mean + e);
      }
  }

  void load_mean(int k, int slot) {
    load_numbers(job_.mean(k, head_, slot), jkv::kBfloat16, 0, g_.parts[k].dim, mean_ + g_.parts[k].start);
  }

  void find_biases(const Chunk *chunks, int count, int queries) {
    for (int c = 0; c < ceil_div(count, kStrip) * kStrip; c++) {
      const bool is_new = g_.sample && begins_run(chunks, c);
      for (Group *group = groups_; group < groups_ + group_count_; group++)
        __builtin_memcpy(group->biases[c], c && !is_new ? group->biases[c - 1] : group->bias, sizeof group->bias);
      if (!is_new) continue;
      for (int k = 0; k < g_.key_parts; k++) load_mean(k, chunks[c].slot);
      for (int i = 0; i < queries; i++)
        groups_[i / kGroup].biases[c][i % kGroup] += dot(turned_ + i * g_.key_dim, mean_, g_.key_dim);
    }
  }

  // Adds the runs' means under a group's weights, which are still scores.
  void add_value_means(const Group &group, const Chunk *chunks, int count) {
    const int dim = g_.values().dim;
    float *sums = of_means_ + (&group - groups_) * kGroup * dim;
    for (int g = 0; g < group.size; g++)
      set_each(sums + g * dim, dim, [decay = group.decay[g]](auto x) { return x * decay; }, sums + g * dim);
    for (int first = 0, end = 1; first < count; first = end++) {
      while (end < count && !begins_run(chunks, end)) end++;
      load_mean(0, chunks[first].slot);
      for (int g = 0; g < group.size; g++) {
        Floats weights = {};
        for (int c = first; c < end; c++) weights += exp_of(group.scores[c][g] - group.peak[g]);
        set_each(sums + g * dim, dim, [w = sum_of(weights)](auto x, auto mean) { return x + w * mean; }, sums + g * dim, mean_);
      }
    }
  }

  // Adds one part of the keys to the scores.
  void score(int k, const Chunk *chunks, int count) {
    const Operand &keys = keys_[k];
    const Part &part = *keys.part;
    auto add_scores = [&](int first, auto multiply) {
      Floats gains[kStrip], products[kStrip][kGroup];
      JKV_UNROLL for (int c = 0; c < kStrip; c++) gains[c] = chunks[first + c].gain(part);
      for (Group *group = groups_; group < groups_ + group_count_; group++)
        with_constant(group->size, [&](auto size) {
          multiply(size, group->queries[k], products);
          JKV_UNROLL for (int g = 0; g < size.value; g++) {
            const float offset = group->offsets[k][g], unit = group->query_units[k][g];
            JKV_UNROLL for (int c = 0; c < kStrip; c++) {
              Floats &score = group->scores[first + c][g];
              score = (products[c][g] * unit + offset) * gains[c] + (k ? score : filled(group->biases[first + c][g]));
            }
          }
        });
    };
    auto multiply = [&](auto codec, const Chunk *source, int first) {
      add_scores(first, [&](auto size, auto... rest) { multiply_keys<size>(codec, keys.field, source, rest...); });
    };
    Chunk decoded[kStrip];
    for (int first = 0; first < count; first += kStrip) {
      if (keys.is_direct) {
        const Chunk *source = for_codec(keys, chunks + first, kStrip, decoded);
#if defined(__AVX2__)
        if (keys.is_in_bytes()) {
          with_nibbles(KeyNibbles{}, keys.field, source, kStrip, decoded, [&](auto... codes) {
            add_scores(first, [&](auto size, auto... rest) { multiply_key_bytes<size>(codes..., rest...); });
          });
          continue;
        }
#endif
        with_product_codec(part, keys.field.width, [&](auto codec) { multiply(codec, source, first); });
      } else {
        for (int c = 0; c < kStrip; c++) decoded[c] = decoded_chunk(c, kStrip);
        decode(part, keys.places, part.dim, chunks + first, kStrip, decoded_, kStrip, 1);
        multiply(Decoded{}, decoded, first);
      }
    }
  }

  // Turns a group's scores into weights for the values' levels.
  void weigh(Group &group, const Chunk *chunks, int count) {
    const float softcap = *job_.softcap;
    const Ints lanes = lane_numbers(Lanes{});
    Floats peaks = filled(kMasked), earlier_peaks = peaks;
    bool is_plain = !softcap;
    for (int c = 0; c < count; c++) is_plain &= chunks[c].count == kLanes;
    for (int g = 0; g < group.size; g++) {
      Floats top = filled(group.peak[g]);
      const bool sees_all = is_plain && chunks[0].slot >= group.low[g] && chunks[count - 1].slot + kLanes <= group.high[g];
      for (int c = 0; sees_all && c < count; c++) top = max(top, group.scores[c][g]);
      for (int c = 0; !sees_all && c < count; c++) {
        Floats score = capped(group.scores[c][g], softcap);
        const int slot = chunks[c].slot, end = min(group.high[g], slot + chunks[c].count);
        if (slot < group.low[g] || slot + kLanes > end) {
          const Ints token = slot + lanes;
          score = (token < end) & ((token >= group.low[g]) | (token < g_.keep)) ? score : filled(-__builtin_inff());
        }
        top = max(top, group.scores[c][g] = score);
      }
      const float earlier = exchange(group.peak[g], max_of(top));
      earlier_peaks = lanes % kGroup == g ? filled(earlier) : earlier_peaks;
      peaks = lanes % kGroup == g ? filled(group.peak[g]) : peaks;
    }
    group.decay = exp_of(earlier_peaks - peaks);
    if (has_value_means()) add_value_means(group, chunks, count);

    Floats gains[kMostChunks];
    for (int c = 0; c < count; c++) gains[c] = chunks[c].gain(g_.values());
    for (int g = 0; g < group.size; g++) {
      Floats total = {}, scaled = {};  // apart from the running sums, beside which each small weight would round away
      const float peak = group.peak[g];
      auto exponentiate = [&](auto is_coarse) {
        for (int c = 0; c < count; c++) {
          Floats weight = exp_of<is_coarse>(group.scores[c][g] - peak);
          total += weight, scaled += group.scores[c][g] = weight * gains[c];
        }
      };
      g_.values().dtype == jkv::kBfloat16 && !has_value_means() ? exponentiate(std::true_type{}) : exponentiate(std::false_type{});
      group.total[g] = group.total[g] * group.decay[g] + total;
      group.scaled[g] = group.scaled[g] * group.decay[g] + scaled;
      narrow_weights(group, g, count);
    }
  }

  void narrow_weights(Group &group, int g, int count) const {
#if defined(__AVX2__)
    if (values_.is_in_bytes()) {
      for (int c = count; c % kByteRun; c++) group.scores[c][g] = Floats{};
      for (int c = 0; c < count; c += kByteRun) group.weight_units[c / kByteRun][g] = byte_weights(group.scores + c, g);
      if (group.decay[g] != 1)
        for (int i = g; i < weighted_vectors_; i += kGroup) group.weighted[i] *= group.decay[g];
      return;
    }
#endif
    if (values_.is_paired()) group.weight_units[0][g] = pair_weights(group.scores, g, count);
  }

  void add_values(const Chunk *chunks, int count) {
    const Part &part = g_.values();
    auto multiply = [&](auto codec, const jkv::Field &field, const Chunk *source, int first_seat) {
      for (Group *group = groups_; group < groups_ + group_count_; group++)
        with_constant(group->size, [&](auto size) {
          Floats *weighted = group->weighted + first_seat * kGroup / kLanes;
          multiply_values<size>(codec, field, source, count, group->scores, group->weight_units[0], group->decay,
                                weighted);
        });
    };
    Chunk decoded[kMostChunks];
    if (values_.is_direct) {
      const Chunk *source = for_codec(values_, chunks, ceil_div(count, kStrip) * kStrip, decoded);
#if defined(__AVX2__)
      if (values_.is_in_bytes()) {
        return with_nibbles(ValueNibbles{}, values_.field, source, count, decoded, [&](auto... codes) {
          for (Group *group = groups_; group < groups_ + group_count_; group++)
            with_constant(group->size, [&](auto size) {
              multiply_value_bytes<size>(codes..., count, group->scores, group->weight_units, group->weighted);
            });
        });
      }
#endif
      with_product_codec(part, values_.field.width, [&](auto codec) { multiply(codec, values_.field, source, 0); });
      return;
    }
    for (int c = 0; c < count; c++) decoded[c] = decoded_chunk(c * kStrip, 1);
    for (int first = 0; first < part.dim; first += kStrip) {
      const int elements = min(kStrip, part.dim - first);
      decode(part, values_.places + first, elements, chunks, count, decoded_, 1, kStrip);
      multiply(Decoded{}, {0, elements, 32}, decoded, first);
    }
  }

  // The chunks as a codec reads them: themselves, or widened copies.
  const Chunk *for_codec(const Operand &operand, const Chunk *chunks, int count, Chunk *copies) const {
    if (!operand.is_widened) return chunks;
    for (int c = 0; c < count; c++) {
      widen(*operand.part, chunks[c], reinterpret_cast<Words *>(decoded_) + c * operand.field.words);
      copies[c] = decoded_chunk(c * operand.field.words, 1);
    }
    return copies;
  }

#if defined(__AVX2__)
  // Calls `use(nibbles, field, chunks)`. Many queries share one unpacking.
  template <class Nibbles, class Use>
  JKV_INLINE void with_nibbles(Nibbles nibbles, jkv::Field field, const Chunk *chunks, int count, Chunk *copies,
                               Use use) {
    if (group_count_ * kGroup <= kMostDirectQueries) return use(nibbles, field, chunks);
    unpack(nibbles, field, chunks, count, reinterpret_cast<Bytes *>(decoded_), copies);
    use(Unpacked{}, jkv::Field{0, field.words, field.width}, copies);
  }
#endif

  Chunk decoded_chunk(int first, int step) const {
    const uint32_t *words = reinterpret_cast<const uint32_t *>(decoded_ + first);
    return {words, step * kLanes, words, 0, kLanes};
  }

  // Gives the results in the true basis. The first split adds the floats.
  void finish(int split, int queries) {
    const Part &values = g_.values();
    const jkv::Partial result = job_.of_split(split);
    if (split == 0) floats_.load_copies(head_, token_of(0), token_of(queries - 1));
    for (int i = 0; i < queries; i++) {
      const Group &group = groups_[i / kGroup];
      const int g = i % kGroup;
      const size_t at = first_result() + i;
      const float offset = values.offset ? values.offset * sum_of(group.scaled[g]) : 0;
      float *out = result.weighted + at * values.dim;
      each_seat(values_, [&](int e, int seat) { out[e] = weighted_at(group, g, seat) + offset; });
      if (has_value_means()) set_each(out, values.dim, [](auto x, auto y) { return x + y; }, out, of_means_ + i * values.dim);
      float &total = result.total[at] = sum_of(group.total[g]), &peak = result.peak[at] = group.peak[g];
      Basis::of(job_, values, head_).leave(out, total);
      if (split == 0) floats_.add(queries_ + i * g_.key_dim, head_, first_query_ + i, {out, &total, &peak});
    }
  }

  float weighted_at(const Group &group, int g, int seat) const {
    if (!values_.is_in_bytes()) return reinterpret_cast<const float *>(group.weighted)[seat * kGroup + g];
    const Floats &shares = group.weighted[(seat / 8 * 2 + seat % 2) * kGroup + g];
    float sum = 0;
    for (int lane = 0; lane < kLanes; lane += 4) sum += shares[lane + seat % 8 / 2];
    return sum;
  }

  // Calls `use(element, seat)`, with the place that each element has in the products' order.
  template <class Use>
  static void each_seat(const Operand &operand, Use use) {
    const int planes = 32 / operand.field.width, words = operand.field.words, dim = operand.part->dim;
    for (int plane = 0; plane < planes; plane++)
      for (int word = 0; word < min(words, dim - plane * words); word++)
        use(plane * words + word, word * planes + plane);
  }

  const jkv::Job &job_;
  const jkv::Geometry &g_;
  FloatTokens floats_;
  int block_ = 0, first_query_ = 0;
  size_t head_ = 0;  // counted through all the blocks
  Operand keys_[2], values_;
  int turn_chunks_, weighted_vectors_, group_count_ = 0;
  uint32_t *spare_[2];
  Floats *decoded_;
  float *queries_, *turned_;  // scaled: in the true basis, and in that of the codes
  float *mean_, *of_means_;   // a run's, and for each query the weighted sum of them
  Group *groups_;
};

}  // namespace
