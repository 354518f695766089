// The custom call that XLA makes: it shares a job's items among XLA's own threads.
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

struct Work {
  Job job;
  const Path &path = current_path();
  int64_t items = 0;
  std::atomic<int64_t> next = 0;
  ffi::CountDownPromise done;

  // A thread that wakes too late finds no item, and so touches none of the job's arrays.
  void run() {
    struct alignas(64) Line {
      char bytes[64];
    };
    thread_local std::vector<Line> scratch;
    for (int64_t item; (item = next++) < items; done.CountDown()) {
      scratch.resize(std::max(scratch.size(), path.scratch_bytes(job) / sizeof(Line) + 1));
      path.attend(job, item, scratch.data());
    }
  }
};

double multiply_adds(const Job &job) {
  const Geometry &g = job.geometry;
  double seen = 0;
  for (int64_t i = 0; i < int64_t(g.blocks) * g.queries; i++) seen += std::max<double>(0, double(job.high[i]) - job.low[i]);
  // Fewer than four queries save no time, since decoding then takes most of it.
  return seen * g.heads * (g.keys[0].dim + g.values.dim) * std::max(1.0, 4.0 / g.queries);
}

const char *gather(ffi::RemainingArgs arguments, ffi::RemainingRets results, std::vector<Buffer> &buffers) {
  auto add = [&](const ffi::AnyBuffer &buffer) { buffers.push_back({buffer.untyped_data(), buffer.size_bytes() / 4}); };
  for (size_t i = 0; i < arguments.size(); i++) add(*arguments.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); i++) add(**results.get<ffi::AnyBuffer>(i));
  return buffers.size() == kBuffers ? nullptr : "the call has the wrong number of arrays";
}

ffi::Future attend(ffi::ThreadPool pool, ffi::Span<const uint8_t> geometry, ffi::RemainingArgs arguments,
                   ffi::RemainingRets results) {
  auto work = std::make_shared<Work>();
  std::vector<Buffer> buffers;
  const char *error = gather(arguments, results, buffers);
  if (error || (error = prepare(work->job, geometry.begin(), geometry.size(), buffers.data()))) {
    ffi::Promise failure;
    ffi::Future future(failure);
    failure.SetError(ffi::Error::InvalidArgument(std::string("jkv: ") + error));
    return future;
  }
  work->items = count_items(work->job);
  work->done = ffi::CountDownPromise(work->items);
  ffi::Future future(work->done);
  double threads = std::min({double(pool.num_threads()), double(work->items), multiply_adds(work->job) / kWorthAThread});
  for (int helper = 2; helper <= threads; helper++) pool.Schedule([work] { work->run(); });
  work->run();
  return future;
}

XLA_FFI_DEFINE_HANDLER(kAttend, attend,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<ffi::Span<const uint8_t>>("geometry")
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace
}  // namespace jkv

JKV_EXPORT XLA_FFI_Error *jkv_attend(XLA_FFI_CallFrame *frame) { return jkv::kAttend(frame); }

// The jaxlib whose headers this was built with. An older one cannot load it.
JKV_EXPORT const char *jkv_jaxlib() { return JKV_JAXLIB; }
