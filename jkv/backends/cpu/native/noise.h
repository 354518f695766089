// The estimate of noise of one block and head, as in jkv/calibration/noise.py and backends/learn.py.
#pragma once

#include "basis.h"
#include "numbers.h"

namespace {

class Noise {
 public:
  Noise(const jkv::Job &job, Arena &memory) : job_(job), g_(job.geometry), dim_(g_.key_dim) {
    query_ = memory.take<float>(dim_), errors_ = memory.take<float>(jkv::kSamples * dim_);
    value_ = memory.take<float>(g_.values().dim);
  }

  // For a job that writes `count` tokens.
  void begin(size_t head, int count) {
    head_ = head, count_ = count, first_ = job_.first_slot(head / g_.heads), samples_ = rates_ = false;
    if (!g_.writes || !g_.is_lossy) return;
    keys_ = job_.noise + head * g_.noise_size(), squares_ = keys_ + 2 * jkv::kSamples * dim_;
    state_ = reinterpret_cast<State *>(squares_ + g_.values().dim);
    const int last = first_ + count - 1;
    const bool is_periodic = (last + 1) % kPeriod < count;
    samples_ = last < kPeriod || state_->samples < jkv::kSamples || is_periodic;
    rates_ = g_.group && last >= g_.coded_from && (state_->ratings < kPeriod || is_periodic);
  }

  // Where the encoder is to leave the key that a new token's codes give, if the token is sampled.
  float *place_for(int token) const {
    for (int age = 0; samples_ && age < jkv::kSamples; age++)
      if (pick(age) == token) return errors_ + age * dim_;
    return nullptr;
  }

  void observe() {
    if (rates_) rate();
    for (int age = jkv::kSamples - 1; samples_ && age >= 0; age--)
      if (const int slot = first_ + pick(age); pick(age) >= 0 && slot > 0 && slot % jkv::kRun >= g_.sample - 1)
        include(slot, errors_ + age * dim_);
    if (rates_ && count_ > 1) rate();
  }

 private:
  struct State {
    float samples, ratings, is_stale, level;
  };
  static constexpr int kPeriod = 32;
  static constexpr float kFaultLevel = 2;

  static float finite(float x) { return __builtin_fabsf(x) < __builtin_inff() ? x : 0; }
  int pick(int age) const { return count_ - 1 - age * max(count_ / jkv::kSamples, 1); }

  void include(int slot, const float *decoded) {
    float *errors = keys_ + jkv::kSamples * dim_;
    for (float *each : {keys_, errors}) __builtin_memmove(each + dim_, each, (jkv::kSamples - 1) * dim_ * sizeof(float));
    for (int i = 0; i < g_.key_parts; i++) load_token(job_, i, head_, slot, keys_ + g_.parts[i].start);
    for (int e = 0; e < dim_; e++) errors[e] = finite(decoded[e] - keys_[e]), keys_[e] = finite(keys_[e]);
    load_token(job_, g_.value_part, head_, slot, value_);
    for (int e = 0; e < g_.values().dim; e++)
      squares_[e] = finite(squares_[e] + (value_[e] * value_[e] - squares_[e]) / (state_->samples + 1));
    state_->samples = min(state_->samples + 1, 256.f);
  }

  void rate() {
    if (state_->samples < jkv::kSamples || state_->level > kFaultLevel) return;
    const int picks = min(count_, jkv::kSamples);
    const float count = min<float>(count_, max<float>(kPeriod - state_->ratings, jkv::kSamples)), least = of_values();
    float mean = 0;
    for (int age = 0; age < picks; age++) {
      float worst = least;
      for (int member = 0; member < g_.group; member++) {
        load_new_query(job_, head_, pick(age), member, query_);
        worst = max(worst, of_scores());
      }
      mean += min(__builtin_sqrtf(worst), 12.f) / picks;
    }
    const float kept = __builtin_powf(0.9f, count);
    state_->level = kept * state_->level + (1 - kept) * mean, state_->ratings = min<float>(state_->ratings + count, kPeriod);
  }

  float of_scores() const {
    float scores[jkv::kSamples] = {}, found = 0, expected = 0, error = 0, worst = 0, common = 0;
    for (int e = 0; e < dim_; e++) {
      const float q = query_[e] *= *job_.scale;
      float mean = 0;
      for (int i = 0; i < jkv::kSamples; i++) mean += keys_[i * dim_ + e] / jkv::kSamples;
      for (int i = 0; i < jkv::kSamples; i++) {
        const float term = q * (keys_[i * dim_ + e] - mean);
        scores[i] += term, expected += term * term;
      }
      common += q * mean * q * mean;
    }
    for (int i = 0; i < jkv::kSamples; i++) {
      const float miss = dot(query_, keys_ + (jkv::kSamples + i) * dim_, dim_);
      found += scores[i] * scores[i], error += miss * miss, worst = max(worst, miss * miss);
    }
    error = (error - worst) * 2 / 3;
    return expected <= 1e-11f * common ? 0 : finite(error / max(max(found, expected / 64) / (jkv::kSamples - 1), 1.f));
  }

  float of_values() const {
    float sum = 0, logs = 0, count = 0;
    for (int e = 0; g_.value_error && e < g_.values().dim; e++)
      if (squares_[e] > 0) sum += squares_[e], logs += __builtin_logf(squares_[e]), count++;
    return min(finite(g_.value_error * sum / g_.values().dim / __builtin_expf(logs / max(count, 1.f))), kFaultLevel);
  }

  const jkv::Job &job_;
  const jkv::Geometry &g_;
  const int dim_;
  size_t head_ = 0;
  int first_ = 0, count_ = 0;
  bool samples_ = false, rates_ = false;
  float *query_, *errors_, *value_;  // scratch
  float *keys_ = nullptr, *squares_ = nullptr;
  State *state_ = nullptr;
};

}  // namespace
