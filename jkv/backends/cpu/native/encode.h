// The encoders of jkv/encodings: dense.py, fp8.py and rotated_int.py.
#pragma once

#include <initializer_list>

#include "basis.h"
#include "numbers.h"

namespace {

// Makes the records of one block's and head's new tokens. Its vectors are padded with zeros to whole numbers of lanes.
class Encoder {
 public:
  Encoder(const jkv::Job &job, Arena &memory) : job_(job), g_(job.geometry) {
    const int most = ceil_div(max(g_.key_dim, g_.values().dim), kLanes);
    for (Floats **vector : {&x_, &points_, &errors_, &savings_}) *vector = memory.take<Floats>(most);
    directions_ = memory.take<Floats>(jkv::kDirections * most);
    codes_ = memory.take<Words>(most), record_ = memory.take<uint32_t>(g_.words);
  }

  void run(int64_t head) {
    uint32_t *records = job_.records + head * g_.words * g_.tokens;
    __builtin_memset(records, 0, size_t(g_.words) * g_.tokens * sizeof(uint32_t));
    for (int i = 0; i < g_.part_count; i++) {
      const Basis basis = begin(g_.parts[i], head);
      for (int token = 0; token < g_.tokens; token++) {
        if (g_.writes && job_.slots[head / g_.heads * g_.tokens + token] < 0) break;
        x_[size_ - 1] = Floats{};
        load_new_token(job_, i, head, token, as_floats(x_));
        basis.enter(as_floats(x_), as_floats(x_));
        pack(encode(), records + token);
      }
    }
  }

 private:
  Basis begin(const jkv::Part &part, int64_t head) {
    part_ = &part, dim_ = part.dim, size_ = ceil_div(dim_, kLanes), bits_ = part.low.width + part.high.width;
    top_ = 1u << (bits_ - 1), has_axes_ = false;
    const Basis basis = Basis::of(job_, part, head);
    __builtin_memset(directions_, 0, jkv::kDirections * size_ * sizeof(Floats));
    for (int j = 0; basis.mean && bits_ < 8 && j < jkv::kDirections; j++) {
      basis.query(job_.directions[j] + head * g_.key_dim + part.start, as_floats(direction(j)));
      has_axes_ |= j > 0 && product(direction(j), direction(j)) > 0;
    }
    return basis;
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
    if (has_axes_) refine(gain);
    for (int i = 0; i < size_; i++) codes_[i] = gain == gain ? nearest_short(points_[i] - part_->offset) : Words{};
    return gain;
  }

  // As in cache/record.py.
  void pack(float gain, uint32_t *record) const {
    const uint32_t *codes = reinterpret_cast<const uint32_t *>(codes_);
    for (const jkv::Field *field : {&part_->low, &part_->high}) {
      if (!field->width) continue;
      const int shift = field == &part_->low ? 0 : part_->low.width;
      const uint32_t mask = ~0u >> (32 - field->width);
      __builtin_memset(record_, 0, field->words * sizeof(uint32_t));
      for (int e = 0, bit = 0; e < dim_; bit += field->width)
        for (int word = 0; word < field->words && e < dim_; word++, e++) record_[word] |= (codes[e] >> shift & mask) << bit;
      for (int word = 0; word < field->words; word++) record[size_t(field->row + word) * g_.tokens] = record_[word];
    }
    if (const int half = part_->first_scale; part_->has_gain)
      record[size_t(half / 2) * g_.tokens] |= ((Words)filled(gain))[0] >> 16 << half % 2 * 16;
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
      float misses[jkv::kDirections];
      for (int j = 0; j < jkv::kDirections; j++) misses[j] = product(errors_, direction(j));
      Floats most = {};
      for (int i = 0; i < size_; i++) {
        Floats slope = errors_[i], curvature = filled(1);
        for (int j = 0; j < jkv::kDirections; j++)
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
  const jkv::Part *part_ = nullptr;
  int dim_ = 0, size_ = 0, bits_ = 0;  // `size_` counts vectors
  float top_ = 0;
  bool has_axes_ = false;
  Floats *x_, *points_, *errors_, *savings_, *directions_;
  Words *codes_;
  uint32_t *record_;
};

}  // namespace
