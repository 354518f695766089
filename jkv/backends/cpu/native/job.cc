// Checks a job before the kernel trusts it, and chooses the vector path.
#include "job.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <new>
#include <vector>

namespace jkv {

extern const Path vnni, avx512, avx2, neon, plain;

namespace {

constexpr int kMostDim = 4096;

std::vector<const Path *> available_paths() {
#if defined(__x86_64__)
  std::vector<const Path *> paths;
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) paths.push_back(&vnni);
  if (has_avx512) paths.push_back(&avx512);
  if (has_avx2) paths.push_back(&avx2);
  paths.push_back(&plain);
  return paths;
#elif defined(__aarch64__)
  return {&neon};
#else
  return {&plain};
#endif
}

std::atomic<const Path *> &chosen_path() {
  static std::atomic<const Path *> path = available_paths().front();
  return path;
}

bool is_among(int value, std::initializer_list<int> choices) {
  return std::find(choices.begin(), choices.end(), value) != choices.end();
}

bool fits(const Field &field, int dim, int record_words) {
  return is_among(field.width, {1, 2, 4, 8, 16, 32}) && field.words == (dim * field.width + 31) / 32 &&
         field.row >= 0 && field.row <= record_words - field.words;
}

bool fits(const Part &part, int record_words) {
  if (part.dim < 1 || part.dim > kMostDim || !fits(part.low, part.dim, record_words)) return false;
  if (part.high.width && !fits(part.high, part.dim, record_words)) return false;
  if (part.kind < kFloat32 || part.kind > kAffine) return false;
  if (part.kind == kTable && part.low.width + part.high.width > 8) return false;
  const int float_widths[] = {32, 16, 16, 8};
  if (part.kind <= kFp8 && (part.low.width != float_widths[part.kind] || part.high.width)) return false;
  if (part.kind > kFp8 && part.low.width + part.high.width > 16) return false;
  int scales = part.has_gain ? 1 : 0;
  if (part.kind == kAffine) {
    if (part.group_size < 1 || part.dim % part.group_size) return false;
    scales = part.dim / part.group_size * (part.dtype == kFloat32 ? 4 : 2);
  }
  return !scales || (part.first_scale >= 0 && part.first_scale <= 2 * int64_t(record_words) - scales);
}

// Points a job's members at a call's buffers, one after another.
class Binder {
 public:
  explicit Binder(const Call &call) : call_(call) {}

  template <class T>
  void take(T *&pointer, std::initializer_list<int32_t> shape) {
    size_t size = 1;
    for (int32_t n : shape) fits_ &= n >= 0 && !__builtin_mul_overflow(size, size_t(n), &size);
    if ((fits_ &= taken_ < call_.buffer_count && call_.buffers[taken_].size == size))
      pointer = static_cast<T *>(call_.buffers[taken_++].data);
  }

  const char *error() const {
    return fits_ && taken_ == call_.buffer_count ? nullptr : "the arrays do not have the sizes that the job gives them";
  }

 private:
  const Call &call_;
  size_t taken_ = 0;
  bool fits_ = true;
};

template <class Description>
const char *describe(Description &description, const Call &call) {
  if (call.description_bytes != sizeof description)
    return "the library was built from other sources; install jkv again";
  std::memcpy(&description, call.description, sizeof description);
  return nullptr;
}

// Every tile that a block's queries reach must be in its list, and in the codes.
const char *check_block(const Attention &job, int64_t block) {
  const Geometry &g = job.geometry;
  int64_t skip = job.skip[block], keep_tiles = (int64_t(g.keep) + g.tile - 1) / g.tile, needed = 0;
  for (int64_t i = block * g.queries; i < (block + 1) * g.queries; i++) {
    int64_t low = job.low[i], high = job.high[i], last = (high - 1) / g.tile;
    if (high <= 0) continue;
    if (high > INT32_MAX - (1 << 16) || low < 0 || skip < 0) return "a length is out of range";
    if (skip && low / g.tile < keep_tiles + skip) return "a query sees a tile that its list skips";
    needed = std::max({needed, std::min(last + 1, keep_tiles), last - skip + 1});
  }
  if (needed > g.visits) return "a length reaches past the list of tiles";
  const int32_t *tiles = job.tiles + block * g.visits;
  bool in_range = std::all_of(tiles, tiles + needed, [&](int32_t id) { return id >= 0 && id < g.tiles; });
  return in_range ? nullptr : "a tile id is out of range";
}

}  // namespace

const char *prepare(Attention &job, const Call &call) {
  Geometry &g = job.geometry;
  if (const char *error = describe(g, call)) return error;
  if (!is_among(g.key_parts, {1, 2}) || g.keep < 0 || g.first_coded < 0 || g.key_dim > kMostDim ||
      std::min({g.tiles, g.heads, g.words, g.tile, g.blocks, g.queries, g.splits, g.key_dim}) < 1)
    return "the geometry is invalid";
  const bool is_calibrated = g.keys[0].is_rotated;
  for (const Part *part : {&g.keys[0], &g.keys[g.key_parts - 1], &g.values}) {
    const bool is_in_key =
        part->start >= 0 && part->start <= int64_t(g.key_dim) - part->dim && bool(part->is_rotated) == is_calibrated;
    if (!fits(*part, g.words) || !(is_in_key || (part == &g.values && part->start < 0)))
      return "a format does not fit the record";
  }

  Binder binder(call);
  binder.take(job.codes, {g.tiles, g.heads, g.words, g.tile});
  binder.take(job.tiles, {g.blocks, g.visits});
  binder.take(job.skip, {g.blocks});
  binder.take(job.queries, {g.blocks, g.heads, g.queries, g.key_dim});
  binder.take(job.low, {g.blocks, g.queries});
  binder.take(job.high, {g.blocks, g.queries});
  binder.take(job.softcap, {1});
  binder.take(job.signs, {std::max(g.key_dim, g.values.dim)});
  binder.take(job.key_mean, {is_calibrated, g.blocks, g.heads, g.key_dim});
  binder.take(job.key_scale, {is_calibrated, g.blocks, g.heads, g.key_dim});
  binder.take(job.float_keys, {g.blocks, g.heads, g.floats, g.key_dim});
  binder.take(job.float_values, {g.blocks, g.heads, g.floats, g.values.dim});
  binder.take(job.seen, {g.blocks, g.queries, g.floats});
  binder.take(job.sinks, {g.blocks, g.heads, g.queries});
  binder.take(job.weighted, {g.splits, g.blocks, g.heads, g.queries, g.values.dim});
  binder.take(job.total, {g.splits, g.blocks, g.heads, g.queries});
  binder.take(job.peak, {g.splits, g.blocks, g.heads, g.queries});
  if (const char *error = binder.error()) return error;

  for (int block = 0; block < g.blocks; block++)
    if (const char *error = check_block(job, block)) return error;
  return nullptr;
}

const char *prepare(Encoding &job, const Call &call) {
  Grid &g = job.grid;
  if (const char *error = describe(g, call)) return error;
  if (std::min({g.blocks, g.tokens, g.heads, g.dim}) < 1 || g.dim > kMostDim || g.bits < 2 || g.bits > 8 ||
      !is_among(g.statistics, {0, 3, 2 + kDirections}))
    return "the grid is invalid";
  Binder binder(call);
  binder.take(job.vectors, {g.blocks, g.tokens, g.heads, g.dim});
  binder.take(job.signs, {g.dim});
  binder.take(job.calibration, {g.blocks, g.heads, g.statistics, g.dim});
  binder.take(job.codes, {g.blocks, g.tokens, g.heads, g.dim});
  binder.take(job.gains, {g.blocks, g.tokens, g.heads});
  return binder.error();
}

int64_t count_items(const Attention &job) {
  const Geometry &g = job.geometry;
  return int64_t(g.splits) * g.blocks * g.heads * ((g.queries - 1) / kItemQueries + 1);
}

int64_t count_items(const Encoding &job) { return int64_t(job.grid.blocks) * job.grid.heads; }

Scratch::~Scratch() { std::free(data_); }

// Not the aligned operator new, which the oldest macOS that Python builds for lacks.
void *Scratch::at_least(size_t bytes) {
  if (bytes > bytes_) {
    void *larger;
    if (posix_memalign(&larger, 64, bytes) != 0) throw std::bad_alloc();
    std::free(data_);
    data_ = larger;
    bytes_ = bytes;
  }
  return data_;
}

const Path &current_path() { return *chosen_path(); }

}  // namespace jkv

const char *jkv_path() { return jkv::current_path().name; }

bool jkv_use_path(const char *name) {
  for (const jkv::Path *path : jkv::available_paths())
    if (std::strcmp(path->name, name) == 0) {
      jkv::chosen_path() = path;
      return true;
    }
  return false;
}
