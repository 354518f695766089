// The custom calls that XLA makes: each shares a job's items among XLA's own threads.
#include <algorithm>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "job.h"
#include "xla/ffi/api/ffi.h"

namespace jkv {
namespace {

namespace ffi = xla::ffi;

// Multiply-adds that take about as long as waking a thread.
constexpr double kWorthAThread = 1e6;

template <class Job>
struct Work {
  Job job;
  const Path &path = current_path();
  int64_t items = 0;
  std::atomic<int64_t> next = 0;
  ffi::CountDownPromise done;

  // A thread that wakes too late finds no item, and so touches none of the job's arrays.
  void run() {
    thread_local Scratch scratch;
    for (int64_t item; (item = next++) < items; done.CountDown()) run_item(path, job, item, scratch);
  }
};

double multiply_adds(const Attention &job) {
  const Geometry &g = job.geometry;
  double seen = 0;
  for (int64_t i = 0; i < int64_t(g.blocks) * g.queries; i++)
    seen += g.floats + std::max<double>(0, double(job.high[i]) - job.low[i]);
  // Fewer than four queries save no time, since decoding then takes most of it.
  return seen * g.heads * (g.keys[0].dim + g.values.dim) * std::max(1.0, 4.0 / g.queries);
}

double multiply_adds(const Encoding &job) {
  return 8.0 * kTrials * job.grid.dim * job.grid.tokens * count_items(job);
}

std::vector<Buffer> gather(ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  std::vector<Buffer> buffers;
  auto add = [&](const ffi::AnyBuffer &buffer) { buffers.push_back({buffer.untyped_data(), buffer.size_bytes() / 4}); };
  for (size_t i = 0; i < arguments.size(); i++) add(*arguments.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); i++) add(**results.get<ffi::AnyBuffer>(i));
  return buffers;
}

template <class Job>
ffi::Future start(ffi::ThreadPool pool, ffi::Span<const uint8_t> description, ffi::RemainingArgs arguments,
                  ffi::RemainingRets results) {
  auto work = std::make_shared<Work<Job>>();
  const std::vector<Buffer> buffers = gather(arguments, results);
  if (const char *error =
          prepare(work->job, {description.begin(), description.size(), buffers.data(), buffers.size()})) {
    ffi::Promise failure;
    ffi::Future future(failure);
    failure.SetError(ffi::Error::InvalidArgument(std::string("jkv: ") + error));
    return future;
  }
  work->items = count_items(work->job);
  work->done = ffi::CountDownPromise(work->items);
  ffi::Future future(work->done);
  double threads =
      std::min({double(pool.num_threads()), double(work->items), multiply_adds(work->job) / kWorthAThread});
  for (int helper = 2; helper <= threads; helper++) pool.Schedule([work] { work->run(); });
  work->run();
  return future;
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<ffi::Span<const uint8_t>>("description")
      .RemainingArgs()
      .RemainingRets();
}

XLA_FFI_DEFINE_HANDLER(kAttend, start<Attention>, binding());
XLA_FFI_DEFINE_HANDLER(kEncode, start<Encoding>, binding());

}  // namespace
}  // namespace jkv

JKV_EXPORT XLA_FFI_Error *jkv_attend(XLA_FFI_CallFrame *frame) { return jkv::kAttend(frame); }
JKV_EXPORT XLA_FFI_Error *jkv_encode(XLA_FFI_CallFrame *frame) { return jkv::kEncode(frame); }

// The jaxlib whose headers this was built with. An older one cannot load it.
JKV_EXPORT const char *jkv_jaxlib() { return JKV_JAXLIB; }
