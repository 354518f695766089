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

bool fits(const Addressing &each, int columns) {
  return each.count > 0 && std::min({each.kept, each.ring, each.per_page}) >= 0 && (each.per_page > 0) == (columns > 0) &&
         each.per_page <= each.count;
}

const char *check(const Geometry &g) {
  if (!is_among(g.part_count, {1, 2}) || g.key_parts < 1 || g.key_parts > g.part_count ||
      !is_among(g.value_part, {0, g.part_count - 1}) || !is_float(g.query_dtype) || g.key_dim > kMostDim ||
      std::min({g.owners, g.heads, g.words, g.tile, g.blocks, g.key_dim}) < 1 || int64_t(g.query_tokens) * g.group > INT32_MAX ||
      std::min({g.keep, g.first, g.recent_cells, g.query_tokens, g.group, g.query_tokens + g.tokens - 1}) < 0 ||
      g.sample < 0 || g.sample > std::max(g.recent_cells, 1) || g.hints < 0 || g.hints > kHints ||
      g.hints > std::max(g.recent_cells, 1) || (g.teaches && !g.group) || (g.sample && !g.parts[0].is_rotated) ||
      !fits(g.tiles, g.columns) || (g.sample && !fits(g.runs, g.columns)))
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
  binder.take(job.owners, {b}), binder.take(job.oldest_exact, {b}), binder.take(job.table, {b, g.columns});
  if (g.group) binder.take(job.scale, {1});
  if (queries) {
    binder.take(job.queries, {b, h, queries, g.key_dim}, g.query_dtype);
    binder.take(job.softcap, {1}), binder.take(job.sinks, {h, queries});
    for (const int32_t **bound : {&job.low, &job.high, &job.end}) binder.take(*bound, {b, g.query_tokens});
  }
  if (g.floats) {
    binder.take(job.float_keys, {b, h, g.floats, g.key_dim});
    binder.take(job.float_values, {b, h, g.floats, value_dim});
    binder.take(job.seen, {b, queries, g.floats});
  }
  for (int i = 0; i < g.part_count && g.tokens; i++)
    binder.take(job.tokens[i], {b, g.tokens, h, g.parts[i].dim}, g.parts[i].given);
  if (g.tokens) binder.take(job.slots, {b, g.tokens});
  if (g.tokens && g.group) binder.take(job.new_queries, {b, g.tokens, h, g.group, g.key_dim}, g.query_dtype);
  binder.take(job.codes, {g.owners, g.tiles.count, h, g.words, g.tile});
  for (int i = 0; i < g.part_count && g.recent_cells; i++)
    binder.take(job.recent[i], {b, g.recent_cells, h, g.parts[i].dim}, g.parts[i].dtype);
  const int32_t pages = g.columns ? g.tiles.count / g.tiles.per_page : 1;
  for (int i = 0; i < g.part_count && g.first; i++)
    binder.take(job.first[i], {g.columns ? g.owners : b, pages, g.first, h, g.parts[i].dim}, g.parts[i].dtype);
  for (int i = 0; i < g.key_parts && g.sample; i++)
    binder.take(job.means[i], {g.owners, g.runs.count, h, g.parts[i].dim}, kBfloat16);
  if (g.sample && g.recent_cells) binder.take(job.held_queries, {b, g.recent_cells, h, g.key_dim}, kBfloat16);
  if (g.is_lossy) binder.take(job.noise, {b, h, g.noise_size()});
  binder.take(job.result.weighted, {b, h, queries, value_dim});
  binder.take(job.result.total, {b, h, queries}), binder.take(job.result.peak, {b, h, queries});
  for (int i = 0; i < g.part_count && g.tokens && !g.writes; i++)
    binder.take(job.decoded[i], {b, g.tokens, h, g.parts[i].dim});
  return binder.error();
}

const char *check_block(const Job &job, int64_t block) {
  const Geometry &g = job.geometry;
  constexpr int64_t kMostSlots = INT32_MAX - (1 << 16);
  const int64_t first = job.first_slot(block), stop = first + job.count(block);
  if (job.owners[block] < 0 || job.owners[block] >= g.owners) return "a row's owner is out of range";
  if (first != INT32_MAX && stop > kMostSlots) return "a slot is out of range";
  for (int64_t i = block * g.query_tokens; i < (block + 1) * g.query_tokens; i++) {
    const int64_t high = job.high[i], end = job.end[i];
    if ((end > 0 || high > 0) && (end > std::min(kMostSlots, stop) || high > end || job.low[i] < 0))
      return "a length is out of range";
  }
  return nullptr;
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
  const size_t heads = size_t(g.blocks) * g.heads, partials = (job.splits - 1) * job.floats_of_a_split();
  const size_t words = heads * g.words * g.tokens, means = g.sample ? heads * g.new_runs() * g.key_dim : 0;
  job.records = static_cast<uint32_t *>(memory.at_least(4 * (words + partials) + 2 * means));
  job.later_splits = reinterpret_cast<float *>(job.records + words);
  job.new_means = reinterpret_cast<uint16_t *>(job.later_splits + partials);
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

int Job::count(int64_t block) const {
  const int32_t *own = slots + block * geometry.tokens;
  return std::find_if(own, own + geometry.tokens, [](int32_t slot) { return slot < 0; }) - own;
}

int64_t Job::find(const Addressing &each, int64_t block, int logical) const {
  int64_t own = logical;
  if (each.per_page) {
    const int column = each.per_page == 1 ? logical : logical / each.per_page;
    const int64_t page = table[block * geometry.columns + std::min(column, geometry.columns - 1)];
    own = (page - column) * each.per_page + logical;
  } else if (each.ring && logical > each.kept) {
    own = each.kept + (logical - each.kept) % each.ring;
  }
  return own >= 0 && own < each.count ? owners[block] * int64_t(each.count) + own : -1;
}

uint32_t *Job::stored_record(int64_t head, int slot) const {
  const Geometry &g = geometry;
  const int64_t tile = find(g.tiles, head / g.heads, slot / g.tile);
  return tile < 0 ? nullptr : codes + (tile * g.heads + head % g.heads) * g.words * g.tile + slot % g.tile;
}

uint16_t *Job::stored_mean(int part, int64_t head, int slot) const {
  const Geometry &g = geometry;
  const int64_t run = find(g.runs, head / g.heads, slot / kRun);
  return run < 0 ? nullptr : means[part] + (run * g.heads + head % g.heads) * g.parts[part].dim;
}

uint16_t *Job::mean(int part, int64_t head, int slot) const {
  const Geometry &g = geometry;
  if (const int first = first_slot(head / g.heads); slot / kRun * kRun >= first)
    return new_means + (head * g.new_runs() + slot / kRun - first / kRun) * g.key_dim + g.parts[part].start;
  uint16_t *stored = stored_mean(part, head, slot);
  return stored ? stored : means[part];
}

int64_t Job::first_owner(int64_t block) const {
  const Geometry &g = geometry;
  return g.columns ? std::max<int64_t>(find(g.tiles, block, 0), 0) / g.tiles.per_page : block;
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
