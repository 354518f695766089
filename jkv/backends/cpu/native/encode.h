// The encoders of jkv/encodings: dense.py, fp8.py and rotated_int.py.
#pragma once

#include <initializer_list>

#include "learn.h"
#include "noise.h"
#include "tokens.h"

namespace {

// Makes the records of one block's and head's new tokens. Its vectors are padded with zeros to whole numbers of lanes.
class Encoder {
 public:
  Encoder(const jkv::Job &job, Arena &memory)
      : job_(job), g_(job.geometry), run_mean_(job, memory), hints_(job, memory), noise_(job, memory) {
    const int most = ceil_div(max(g_.key_dim, g_.values().dim), kLanes);
    for (Floats **vector : {&x_, &mean_, &points_, &errors_, &savings_}) *vector = memory.take<Floats>(most);
    directions_ = memory.take<Floats>(jkv::kHints * most);
    codes_ = memory.take<Words>(most), record_ = memory.take<uint32_t>(g_.words);
  }

  void run(int64_t head) {
    const int64_t block = head / g_.heads;
    const int count = job_.count(block), first = job_.first_slot(block);
    __builtin_memset(job_.records + head * g_.words * g_.tokens, 0, size_t(g_.words) * g_.tokens * sizeof(uint32_t));
    if (!count) return;
    noise_.begin(head, count);
    for (int i = 0; i < g_.part_count; i++) {
      const bool learns = g_.sample && i < g_.key_parts;
      encode_part(i, head, {first - (learns && g_.writes ? resumed(job_, block, count) : 0), first + count}, learns);
    }
    noise_.observe();
  }

 private:
  // Any stored tokens among the slots are exact for every query that is waiting, so they go straight into the cache.
  void encode_part(int index, int64_t head, Range slots, bool learns) {
    const jkv::Part &part = g_.parts[index];
    const Basis basis = Basis::of(job_, part, head);
    const int first = job_.first_slot(head / g_.heads);
    part_ = &part, dim_ = part.dim, size_ = ceil_div(dim_, kLanes), bits_ = part.low.width + part.high.width;
    top_ = 1u << (bits_ - 1), guides_ = 0, are_given_ = false;
    __builtin_memset(directions_, 0, jkv::kHints * size_ * sizeof(Floats));
    __builtin_memset(mean_, 0, size_ * sizeof(Floats));
    hints_.clear();
    for (int age = learns ? min(g_.hints - 1, slots.begin % jkv::kRun) : 0; age > 0; age--)
      hints_.add(part, head, slots.begin - age);

    for (int slot = slots.begin; slot < slots.end; slot++) {
      if (learns && (slot == slots.begin || slot % jkv::kRun == 0)) {
        uint16_t *bits = job_.mean(index, head, slot);
        if (slot % jkv::kRun == 0) run_mean_.learn(index, head, slot, slots.end, bits);
        load_numbers(bits, jkv::kBfloat16, 0, dim_, as_floats(mean_));
      }
      if (basis.mean) choose_directions(basis, head, slot, learns);
      x_[size_ - 1] = Floats{};
      load_token(job_, index, head, slot, as_floats(x_));
      basis.enter(as_floats(x_), as_floats(x_));
      for (int i = 0; learns && i < size_; i++) x_[i] -= mean_[i];
      const float gain = encode();
      if (slot < first) {
        if (uint32_t *record = job_.stored_record(head, slot)) pack(gain, record, g_.tile);
        continue;
      }
      const size_t token = slot - first, vector = (head / g_.heads * g_.tokens + token) * g_.heads + head % g_.heads;
      pack(gain, job_.records + head * g_.words * g_.tokens + token, g_.tokens);
      if (!g_.writes) decode(basis, gain, job_.decoded[index] + vector * dim_);
      if (float *key = part.start < 0 ? nullptr : noise_.place_for(token)) decode(basis, gain, key + part.start);
    }
  }

  // The hints, or without any the calibration's.
  void choose_directions(const Basis &basis, int64_t head, int slot, bool learns) {
    if (learns) {
      hints_.add(*part_, head, slot);
      if (const int count = hints_.directions(dim_, slot, as_floats(directions_), size_ * kLanes))
        return void((guides_ = count, are_given_ = false));
    }
    if (exchange(are_given_, true)) return;
    guides_ = 0;
    for (int j = 0; j < jkv::kHints; j++) {
      basis.query(job_.directions[j] + head * g_.key_dim + part_->start, as_floats(direction(j)));
      if (product(direction(j), direction(j)) > 0) guides_ = j + 1;
    }
  }

  // The vector that was last encoded.
  void decode(const Basis &basis, float gain, float *out) {
    for (int i = 0; i < size_ && part_->kind >= jkv::kFp8; i++)
      x_[i] = (part_->kind == jkv::kFp8 ? Fp8{}(codes_[i], 0) : points_[i]) * gain + mean_[i];
    basis.leave(as_floats(x_), 1);
    __builtin_memcpy(out, x_, dim_ * sizeof(float));
  }

  // Leaves the codes, and gives their gain.
  float encode() {
    if (part_->kind < jkv::kFp8) {
      for (int i = 0; i < size_; i++) codes_[i] = bits_of(x_[i], part_->kind);
      return 1;
    }
    if (part_->kind == jkv::kFp8) {
      const float gain = stored(peak() * (1.f / 448));
      for (int i = 0; i < size_; i++) codes_[i] = Fp8::code_of(clipped(x_[i] / or_one(gain), -448, 448));
      return gain;
    }
    const float gain = bits_ >= 8 ? round_by_peak() : search();
    if (guides_) refine(gain);
    for (int i = 0; i < size_; i++) codes_[i] = gain == gain ? nearest_short(points_[i] - part_->offset) : Words{};
    return gain;
  }

  // As in cache/record.py.
  void pack(float gain, uint32_t *record, size_t stride) const {
    const uint32_t *codes = reinterpret_cast<const uint32_t *>(codes_);
    for (const jkv::Field *field : {&part_->low, &part_->high}) {
      if (!field->width) continue;
      const int shift = field == &part_->low ? 0 : part_->low.width;
      const uint32_t mask = ~0u >> (32 - field->width);
      __builtin_memset(record_, 0, field->words * sizeof(uint32_t));
      for (int e = 0, bit = 0; e < dim_; bit += field->width)
        for (int word = 0; word < field->words && e < dim_; word++, e++) record_[word] |= (codes[e] >> shift & mask) << bit;
      for (int word = 0; word < field->words; word++) record[(field->row + word) * stride] = record_[word];
    }
    if (!part_->has_gain) return;
    uint32_t &scales = record[part_->first_scale / 2 * stride];
    const int shift = part_->first_scale % 2 * 16;
    scales = (scales & ~(0xFFFFu << shift)) | ((Words)filled(gain))[0] >> 16 << shift;
  }

  static float *as_floats(Floats *x) { return reinterpret_cast<float *>(x); }
  static Floats nearest(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
  static Floats clipped(Floats x, float low, float high) { return -max(filled(-high), -max(filled(low), x)); }
  static float stored(float gain) {
    return gain < __builtin_inff() ? round_to(filled(gain), jkv::kBfloat16)[0] : __builtin_nanf("");
  }
  static float or_one(float divisor) { return divisor == 0 ? 1 : divisor; }
  Floats *direction(int j) const { return directions_ + j * size_; }
  Ints is_element(int i) const { return lane_numbers(Lanes{}) + i * kLanes < dim_; }

  float product(const Floats *a, const Floats *b) const {
    Floats sums = {};
    for (int i = 0; i < size_; i++) sums += a[i] * b[i];
    return sum_of(sums);
  }

  float peak() const {
    Floats top = {};
    for (int i = 0; i < size_; i++) top = max(top, x_[i] == x_[i] ? magnitude(x_[i]) : filled(__builtin_inff()));
    return max_of(top);
  }

  float round_by_peak() {
    const float gain = stored(peak() * (1.f / 127));
    for (int i = 0; i < size_; i++) points_[i] = nearest(clipped(x_[i] / or_one(gain), -127, 127));
    return gain;
  }

  // Leaves the best trial's grid points, and gives their gain.
  float search() {
    Floats *unit = errors_;
    const float largest = peak();
    for (int i = 0; i < size_; i++) unit[i] = x_[i] / or_one(largest);
    const float rms = __builtin_sqrtf(product(unit, unit) * (1.f / dim_));
    for (int i = 0; i < size_; i++) unit[i] /= or_one(rms);
    const float wanted = product(unit, direction(0));

    auto cost = [&](int trial) {
      Floats alongs = {}, squares = {}, across = {};
      for (int i = 0; i < size_; i++) {
        const Floats scaled = unit[i] * part_->multipliers[trial],
                     point = nearest(clipped(scaled - 0.5f, -top_, top_ - 1)) + 0.5f;
        const Floats rounding = (points_[i] = is_element(i) ? point : Floats{}) - scaled;
        alongs += rounding * unit[i], squares += rounding * rounding, across += rounding * direction(0)[i];
      }
      const float along = sum_of(alongs) / dim_, miss = sum_of(across) - along * wanted,
                  steps = part_->multipliers[trial] + along;
      return (sum_of(squares) - along * along * dim_ + miss * miss) / (steps * steps);
    };
    int best = 0;
    float least = __builtin_inff();
    for (int trial = 0; trial < jkv::kTrials; trial++)
      if (const float own = cost(trial); own < least) best = trial, least = own;
    cost(best);
    const float gain = dim_ / max(1e-9f, product(points_, unit));
    return stored(rms * largest * gain);
  }

  void refine(float gain) {
    for (int round = 0; round < jkv::kRounds; round++) {
      for (int i = 0; i < size_; i++) errors_[i] = points_[i] - x_[i] / or_one(gain);
      float misses[jkv::kHints];
      for (int j = 0; j < guides_; j++) misses[j] = product(errors_, direction(j));
      Floats most = {};
      for (int i = 0; i < size_; i++) {
        Floats slope = errors_[i], curvature = filled(1);
        for (int j = 0; j < guides_; j++)
          slope += misses[j] * direction(j)[i], curvature += direction(j)[i] * direction(j)[i];
        const Floats moved = errors_[i] = points_[i] - with_sign(filled(1), (Words)slope);
        savings_[i] = is_element(i) & (magnitude(moved) < top_) ? 2 * magnitude(slope) - curvature : Floats{};
        most = max(most, savings_[i]);
      }
      const float saving = max_of(most);
      if (saving == 0) return;
      for (int i = 0; i < size_; i++) points_[i] = savings_[i] == saving ? errors_[i] : points_[i];
    }
  }

  const jkv::Job &job_;
  const jkv::Geometry &g_;
  RunMean run_mean_;
  Hints hints_;
  Noise noise_;
  const jkv::Part *part_ = nullptr;
  int dim_ = 0, size_ = 0, bits_ = 0;  // `size_` counts vectors
  float top_ = 0;
  int guides_ = 0;          // how many directions there are
  bool are_given_ = false;  // those
  Floats *x_, *mean_, *points_, *errors_, *savings_, *directions_;
  Words *codes_;
  uint32_t *record_;
};

}  // namespace
