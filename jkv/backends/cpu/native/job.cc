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
constexpr int kItemsAThread = 4;  // so that threads finish together though rows differ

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

bool is_float(Kind kind) { return kind >= kFloat32 && kind <= kFloat16; }
int32_t bytes_of(Kind dtype) { return dtype == kFloat32 ? 4 : 2; }

bool fits(const Field &field, int dim, int record_words) {
  return is_among(field.width, {1, 2, 4, 8, 16, 32}) && field.words == (dim * field.width + 31) / 32 &&
         field.row >= 0 && field.row <= record_words - field.words;
}

bool fits(const Part &part, int record_words) {
  if (part.dim < 1 || part.dim > kMostDim || !fits(part.low, part.dim, record_words)) return false;
  if (part.high.width && !fits(part.high, part.dim, record_words)) return false;
  if (part.kind < kFloat32 || part.kind > kAffine || !is_float(part.dtype) || !is_float(part.given)) return false;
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

const char *check(const Geometry &g) {
  if (!is_among(g.part_count, {1, 2}) || g.key_parts < 1 || g.key_parts > g.part_count ||
      !is_among(g.value_part, {0, g.part_count - 1}) || !is_float(g.query_dtype) || g.key_dim > kMostDim ||
      std::min({g.heads, g.words, g.tile, g.blocks, g.key_dim}) < 1 || int64_t(g.query_tokens) * g.group > INT32_MAX ||
      std::min({g.keep, g.first, g.recent_cells, g.query_tokens, g.group, g.query_tokens + g.tokens - 1}) < 0)
    return "the geometry is invalid";
  for (int i = 0; i < g.part_count; i++) {
    const Part &part = g.parts[i];
    const bool is_in_key = part.start >= 0 && part.start <= int64_t(g.key_dim) - part.dim &&
                           bool(part.is_rotated) == bool(g.parts[0].is_rotated);
    if (!fits(part, g.words) || !(i < g.key_parts ? is_in_key : part.start < 0))
      return "a format does not fit the record";
    if (g.tokens && (part.kind > kSigned || part.low.width + part.high.width < 2)) return "a format has no encoder";
  }
  return nullptr;
}

// Points a job's members at a call's buffers, one after another.
class Binder {
 public:
  explicit Binder(const Call &call) : call_(call) {}

  template <class T>
  void take(T *&pointer, std::initializer_list<int32_t> shape, Kind dtype = kFloat32) {
    size_t bytes = bytes_of(dtype);
    for (int32_t n : shape) fits_ &= n >= 0 && !__builtin_mul_overflow(bytes, size_t(n), &bytes);
    if ((fits_ &= taken_ < call_.buffer_count && call_.buffers[taken_].bytes == bytes))
      pointer = static_cast<T *>(call_.buffers[taken_++].data);
  }

  const char *error() const { return fits_ ? nullptr : "the arrays do not have the sizes that the job gives them"; }

 private:
  const Call &call_;
  size_t taken_ = 0;
  bool fits_ = true;
};

const char *bind(Job &job, const Call &call) {
  const Geometry &g = job.geometry;
  const int32_t b = g.blocks, h = g.heads, queries = g.queries(), value_dim = g.values().dim;
  Binder binder(call);
  binder.take(job.signs, {std::max(g.key_dim, value_dim)});
  for (const float **statistic : {&job.key_mean, &job.key_scale, job.directions, job.directions + 1,
                                  job.directions + 2, job.directions + 3})
    binder.take(*statistic, {bool(g.parts[0].is_rotated), b, h, g.key_dim});
  if (queries) {
    binder.take(job.queries, {b, h, queries, g.key_dim}, g.query_dtype);
    binder.take(job.scale, {1}), binder.take(job.softcap, {1}), binder.take(job.sinks, {h, queries});
    for (const int32_t **bound : {&job.low, &job.high, &job.end}) binder.take(*bound, {b, g.query_tokens});
    binder.take(job.tiles, {b, g.visits}), binder.take(job.skip, {b});
  }
  if (g.floats) {
    binder.take(job.float_keys, {b, h, g.floats, g.key_dim});
    binder.take(job.float_values, {b, h, g.floats, value_dim});
    binder.take(job.seen, {b, queries, g.floats});
  }
  for (int i = 0; i < g.part_count && g.tokens; i++)
    binder.take(job.tokens[i], {b, g.tokens, h, g.parts[i].dim}, g.parts[i].given);
  if (g.writes) binder.take(job.slots, {b, g.tokens}), binder.take(job.targets, {b, g.tokens});
  if (queries || g.writes) {
    if (g.first) binder.take(job.first_owner, {b});
    binder.take(job.codes, {g.tiles, h, g.words, g.tile});
    for (int i = 0; i < g.part_count && g.recent_cells; i++)
      binder.take(job.recent[i], {b, g.recent_cells, h, g.parts[i].dim}, g.parts[i].dtype);
    for (int i = 0; i < g.part_count && g.first; i++)
      binder.take(job.first[i], {g.first_owners, g.first, h, g.parts[i].dim}, g.parts[i].dtype);
  }
  binder.take(job.result.weighted, {b, h, queries, value_dim});
  binder.take(job.result.total, {b, h, queries}), binder.take(job.result.peak, {b, h, queries});
  binder.take(job.records, {b, h, g.words, g.tokens});
  return binder.error();
}

// Every token that a block's queries reach must be new, or in a tile of its list.
const char *check_reads(const Job &job, int64_t block) {
  const Geometry &g = job.geometry;
  const int64_t skip = job.skip[block], keep_tiles = (int64_t(g.keep) + g.tile - 1) / g.tile, start = job.start(block);
  int64_t needed = 0;
  for (int64_t i = block * g.query_tokens; i < (block + 1) * g.query_tokens; i++) {
    const int64_t low = job.low[i], high = job.high[i], end = job.end[i], last = (std::min(high, start) - 1) / g.tile;
    if (end <= 0 && high <= 0) continue;
    if (end > INT32_MAX - (1 << 16) || high > end || end > start + g.tokens || low < 0 || skip < 0)
      return "a length is out of range";
    if (std::min(high, start) <= 0) continue;
    if (skip && low / g.tile < keep_tiles + skip) return "a query sees a tile that its list skips";
    needed = std::max({needed, std::min(last + 1, keep_tiles), last - skip + 1});
  }
  if (needed > g.visits) return "a length reaches past the list of tiles";
  const int32_t *tiles = job.tiles + block * g.visits;
  bool in_range = std::all_of(tiles, tiles + needed, [&](int32_t id) { return id >= 0 && id < g.tiles; });
  return in_range ? nullptr : "a tile id is out of range";
}

const char *check_block(const Job &job, int64_t block) {
  const Geometry &g = job.geometry;
  for (int64_t i = block * g.tokens; g.writes && i < (block + 1) * g.tokens; i++)
    if (job.targets[i] >= g.tiles) return "a tile id is out of range";
  if (job.first_owner && (job.first_owner[block] < 0 || job.first_owner[block] >= g.first_owners))
    return "a page id is out of range";
  return g.queries() ? check_reads(job, block) : nullptr;
}

}  // namespace

const char *prepare(Job &job, const Call &call, int threads, Scratch &memory) {
  job = {};
  Geometry &g = job.geometry;
  if (call.geometry_bytes != sizeof g) return "the library was built from other sources; install jkv again";
  std::memcpy(&g, call.geometry, sizeof g);
  if (const char *error = check(g)) return error;
  if (const char *error = bind(job, call)) return error;
  for (int block = 0; block < g.blocks; block++)
    if (const char *error = check_block(job, block)) return error;

  // By shapes alone, so that a row's sums do not depend on the other rows' lengths.
  job.splits = 1;
  if (const int64_t unsplit = count_items(job, kAttend); unsplit && threads > 1)
    job.splits = std::clamp<int64_t>((kItemsAThread * threads - 1) / unsplit + 1, 1, std::max(1, g.span / kLeastSplit));
  job.later_splits = static_cast<float *>(memory.at_least((job.splits - 1) * job.floats_of_a_split() * sizeof(float)));
  return nullptr;
}

int64_t count_items(const Job &job, int phase) {
  const Geometry &g = job.geometry;
  const int64_t heads = int64_t(g.blocks) * g.heads;
  if (phase == kAttend) return heads * job.splits * ((int64_t(g.queries()) + kItemQueries - 1) / kItemQueries);
  return (phase == kEncode ? g.tokens : g.writes || job.splits > 1) ? heads : 0;
}

int64_t Job::floats_of_a_split() const {
  return int64_t(geometry.blocks) * geometry.heads * geometry.queries() * (geometry.values().dim + 2);
}

Partial Job::of_split(int split) const {
  if (split == 0) return result;
  const int64_t queries = floats_of_a_split() / (geometry.values().dim + 2);
  float *own = later_splits + (split - 1) * floats_of_a_split();
  return {own + 2 * queries, own, own + queries};
}

int32_t Job::start(int64_t block) const {
  return geometry.writes && slots[block * geometry.tokens] >= 0 ? slots[block * geometry.tokens] : INT32_MAX;
}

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
