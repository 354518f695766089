// One vector at a time, with its elements in the lanes: products, and the basis of jkv/calibration/basis.py.
#pragma once

#include "job.h"
#include "vectors.h"

namespace {

JKV_INLINE float dot(const float *a, const float *b, int dim) {
  Floats sums = {};
  int e = 0;
  for (; e + kLanes <= dim; e += kLanes) sums += load(a + e) * load(b + e);
  float sum = sum_of(sums);
  for (; e < dim; e++) sum += a[e] * b[e];
  return sum;
}

// `out[e] = formula(inputs[e]...)`, where the formula takes floats and vectors alike.
template <class Formula, class... Inputs>
JKV_INLINE void set_each(float *out, int dim, Formula formula, const Inputs *...inputs) {
  int e = 0;
  for (; e + kLanes <= dim; e += kLanes) store(out + e, formula(load(inputs + e)...));
  for (; e < dim; e++) out[e] = formula(inputs[e]...);
}

// The Walsh-Hadamard transform of one vector's lanes.
template <int kHalf = 1, int... kLane>
JKV_INLINE Floats hadamard(Floats x, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kHalf < kLanes)
    x = hadamard<2 * kHalf>(shuffled<(kLane ^ kHalf)...>(x, x) + x * Floats{(kLane & kHalf ? -1.f : 1.f)...}, lanes);
  return x;
}

// For the vectors of one part, row and head. It follows jkv/encodings/rotation.py, in `dim * log(dim)` steps.
struct Basis {
  int dim;
  const float *signs;         // null if the encoding does not rotate
  const float *mean, *scale;  // null without a calibration

  // `head` counts through all the blocks.
  static Basis of(const jkv::Job &job, const jkv::Part &part, size_t head) {
    if (!part.is_rotated || part.start < 0) return {part.dim, part.is_rotated ? job.signs : nullptr, nullptr, nullptr};
    const size_t at = head * job.geometry.key_dim + part.start;
    return {part.dim, job.signs, job.key_mean + at, job.key_scale + at};
  }

  void calibrate(const float *x, float *out) const {
    set_each(out, dim, [](auto x, auto mean, auto scale) { return (x - mean) / scale; }, x, mean, scale);
  }

  void enter(const float *x, float *out) const {
    if (mean) calibrate(x, out);
    rotate(mean ? out : x, out);
  }

  // Gives the bias.
  float query(const float *q, float *out) const {
    if (mean) set_each(out, dim, [](auto q, auto scale) { return q * scale; }, q, scale);
    rotate(mean ? out : q, out);
    return mean ? dot(q, mean, dim) : 0;
  }

  // In place, for a sum of vectors under weights that add up to `weight`.
  void leave(float *x, float weight) const {
    if (!signs) return;
    set_each(x, dim, [norm = norm()](auto x) { return x * norm; }, x);
    mix(x);
    set_each(x, dim, [](auto x, auto sign) { return x * sign; }, x, signs);
    if (mean)
      set_each(x, dim, [=](auto x, auto mean, auto scale) { return x * scale + weight * mean; }, x, mean, scale);
  }

  void rotate(const float *x, float *out) const {
    if (!signs) return set_each(out, dim, [](auto x) { return x; }, x);
    set_each(out, dim, [](auto x, auto sign) { return x * sign; }, x, signs);
    mix(out);
    set_each(out, dim, [norm = norm()](auto x) { return x * norm; }, out);
  }

 private:
  int odd() const { return dim / (dim & -dim); }
  float norm() const { return 1 / (odd() * __builtin_sqrt(dim & -dim)); }

  // A reflection of each run of `odd` elements, then Walsh-Hadamard across the runs.
  void mix(float *x) const {
    int half = odd();
    if (half > 1) {
      for (float *run = x; run < x + dim; run += half) {
        float sum = 0;
        for (int e = 0; e < half; e++) sum += run[e];
        for (int e = 0; e < half; e++) run[e] = 2 * sum - half * run[e];
      }
    } else if (dim >= kLanes) {
      for (int e = 0; e < dim; e += kLanes) store(x + e, hadamard(load(x + e), Lanes{}));
      half = kLanes;
    }
    for (; half < dim; half *= 2)
      for (float *a = x, *b = x + half; a < x + dim; a += 2 * half, b += 2 * half) {
        int e = 0;
        for (; e + kLanes <= half; e += kLanes) {
          const Floats first = load(a + e), second = load(b + e);
          store(a + e, first + second), store(b + e, first - second);
        }
        for (; e < half; e++) {
          const float first = a[e], second = b[e];
          a[e] = first + second, b[e] = first - second;
        }
      }
  }
};

}  // namespace
