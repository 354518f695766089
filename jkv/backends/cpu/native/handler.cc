// The custom call that XLA makes. It shares a job's items among XLA's own threads.
#include <algorithm>
#include <atomic>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "job.h"
#include "xla/ffi/api/ffi.h"

namespace jkv {
namespace {

namespace ffi = xla::ffi;

// Multiply-adds that take about as long as waking a thread.
constexpr double kWorthAThread = 1e6;

struct Work {
  Job job;
  Scratch memory;
  const Path &path = current_path();
  int64_t bounds[kPhases + 1] = {};  // of the phases, among all the items
  std::atomic<int64_t> next = 0, finished = 0;
  ffi::CountDownPromise done;

  // A thread that wakes too late finds no item, and so touches none of the job's arrays.
  void run() {
    thread_local Scratch scratch;
    for (int64_t item, phase = 0; (item = next++) < bounds[kPhases]; finished++, done.CountDown()) {
      while (item >= bounds[phase + 1]) phase++;
      // Running threads have taken all the earlier items, so this wait is short and cannot deadlock.
      while (finished < bounds[phase]) std::this_thread::yield();
      path.run[phase](job, item - bounds[phase], scratch);
    }
  }
};

double multiply_adds(const Job &job) {
  const Geometry &g = job.geometry;
  double seen = 0;
  for (int64_t i = 0; i < int64_t(g.blocks) * g.query_tokens; i++)
    seen += g.floats + std::max<double>(0, double(job.end[i]) - job.low[i]);
  // Fewer than four queries save no time, since decoding then takes most of it.
  const double attention = seen * std::max<double>(g.group, 4.0 / std::max(g.query_tokens, 1));
  return (attention + 8.0 * kTrials * g.blocks * g.tokens) * g.heads * (g.key_dim + g.values().dim);
}

ffi::Future start(ffi::ThreadPool pool, ffi::Span<const uint8_t> geometry, ffi::RemainingArgs arguments,
                  ffi::RemainingRets results) {
  std::vector<Buffer> buffers;
  auto add = [&](const ffi::AnyBuffer &buffer) { buffers.push_back({buffer.untyped_data(), buffer.size_bytes()}); };
  for (size_t i = 0; i < arguments.size(); i++) add(*arguments.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); i++) add(**results.get<ffi::AnyBuffer>(i));

  auto work = std::make_shared<Work>();
  const Call call = {geometry.begin(), geometry.size(), buffers.data(), buffers.size()};
  if (const char *error = prepare(work->job, call, pool.num_threads(), work->memory)) {
    ffi::Promise failure;
    ffi::Future future(failure);
    failure.SetError(ffi::Error::InvalidArgument(std::string("jkv: ") + error));
    return future;
  }
  int64_t most_items = 0;
  for (int phase = 0; phase < kPhases; phase++) {
    most_items = std::max(most_items, count_items(work->job, phase));
    work->bounds[phase + 1] = work->bounds[phase] + count_items(work->job, phase);
  }
  work->done = ffi::CountDownPromise(work->bounds[kPhases]);
  ffi::Future future(work->done);
  double threads = std::min({double(pool.num_threads()), double(most_items), multiply_adds(work->job) / kWorthAThread});
  for (int helper = 2; helper <= threads; helper++) pool.Schedule([work] { work->run(); });
  work->run();
  return future;
}

XLA_FFI_DEFINE_HANDLER(kStep, start,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<ffi::Span<const uint8_t>>("geometry")
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace
}  // namespace jkv

JKV_EXPORT XLA_FFI_Error *jkv_step(XLA_FFI_CallFrame *frame) { return jkv::kStep(frame); }

// The jaxlib whose headers this was built with. An older one cannot load it.
JKV_EXPORT const char *jkv_jaxlib() { return JKV_JAXLIB; }
