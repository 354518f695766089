// The encoder of jkv/encodings/rotated_int.py. Around a decode step's few vectors, XLA's takes longer than attention.
#pragma once

#include "basis.h"
#include "codecs.h"

namespace {

// Encodes the tokens of one row and head. Its vectors are padded with zeros to whole numbers of lanes.
class Encoder {
 public:
  static size_t scratch_bytes(const jkv::Encoding &job) {
    return (4 + jkv::kDirections) * ceil_div(job.grid.dim, kLanes) * sizeof(Floats);
  }

  Encoder(const jkv::Encoding &job, void *scratch)
      : job_(job),
        g_(job.grid),
        size_(ceil_div(g_.dim, kLanes)),
        top_(1 << (g_.bits - 1)),
        x_(static_cast<Floats *>(scratch)),
        points_(x_ + size_),
        errors_(points_ + size_),
        savings_(errors_ + size_),
        directions_(savings_ + size_) {
    __builtin_memset(scratch, 0, scratch_bytes(job));
  }

  void encode(int64_t item) {
    const float *statistics = job_.calibration + item * g_.statistics * g_.dim;
    const Basis basis = {g_.dim, job_.signs, g_.statistics ? statistics : nullptr,
                         g_.statistics ? statistics + g_.dim : nullptr};
    for (int j = 0; j + 2 < g_.statistics; j++) basis.query(statistics + (j + 2) * g_.dim, as_floats(direction(j)));
    bool has_axes = false;
    for (int j = 1; j < jkv::kDirections; j++) has_axes |= product(direction(j), direction(j)) > 0;

    for (int64_t token = 0; token < g_.tokens; token++) {
      const size_t index = (item / g_.heads * g_.tokens + token) * g_.heads + item % g_.heads;
      __builtin_memset(x_, 0, size_ * sizeof(Floats));
      basis.enter(job_.vectors + index * g_.dim, as_floats(x_));
      const float gain = g_.bits == 8 ? round_by_peak() : search();
      if (has_axes && g_.bits < 8) refine(gain);
      job_.gains[index] = ((Words)filled(gain))[0] >> 16;
      for (int e = 0; e < g_.dim; e++)
        job_.codes[index * g_.dim + e] = gain == gain ? int(as_floats(points_)[e] - offset()) : 0;
    }
  }

 private:
  static float *as_floats(Floats *x) { return reinterpret_cast<float *>(x); }
  static Floats nearest(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
  static Floats clipped(Floats x, float low, float high) { return -max(filled(-high), -max(filled(low), x)); }
  static float stored(float gain) {
    return gain < __builtin_inff() ? round_to(filled(gain), jkv::kBfloat16)[0] : __builtin_nanf("");
  }
  static float or_one(float divisor) { return divisor == 0 ? 1 : divisor; }
  float offset() const { return g_.bits == 8 ? 0 : 0.5f; }
  Floats *direction(int j) const { return directions_ + j * size_; }
  Ints is_element(int i) const { return lane_numbers(Lanes{}) + i * kLanes < g_.dim; }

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
    const float rms = __builtin_sqrtf(product(unit, unit) * (1.f / g_.dim));
    for (int i = 0; i < size_; i++) unit[i] /= or_one(rms);
    const float wanted = product(unit, direction(0));

    auto cost = [&](int trial) {
      Floats alongs = {}, squares = {}, across = {};
      for (int i = 0; i < size_; i++) {
        const Floats scaled = unit[i] * g_.multipliers[trial],
                     point = nearest(clipped(scaled - 0.5f, -top_, top_ - 1)) + 0.5f;
        const Floats rounding = (points_[i] = is_element(i) ? point : Floats{}) - scaled;
        alongs += rounding * unit[i], squares += rounding * rounding, across += rounding * direction(0)[i];
      }
      const float along = sum_of(alongs) / g_.dim, miss = sum_of(across) - along * wanted,
                  steps = g_.multipliers[trial] + along;
      return (sum_of(squares) - along * along * g_.dim + miss * miss) / (steps * steps);
    };
    int best = 0;
    float least = __builtin_inff();
    for (int trial = 0; trial < jkv::kTrials; trial++)
      if (const float own = cost(trial); own < least) best = trial, least = own;
    cost(best);
    const float gain = g_.dim / max(1e-9f, product(points_, unit));
    return stored(rms * largest * gain);
  }

  void refine(float gain) {
    for (int round = 0; round < g_.rounds; round++) {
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

  const jkv::Encoding &job_;
  const jkv::Grid &g_;
  const int size_;
  const float top_;
  Floats *x_, *points_, *errors_, *savings_, *directions_;
};

}  // namespace
