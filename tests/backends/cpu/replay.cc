// Runs the kernel's jobs without XLA, so that it can be sanitized or emulated: `replay PATH < jobs > arrays`.
//
// A job is a list of byte strings: its geometry, and its arrays. The list and each string begin with
// their length. The output is every array after the job has run.
#include <cstdio>
#include <string>
#include <vector>

#include "job.h"

static bool read_length(uint64_t &length) { return fread(&length, sizeof length, 1, stdin) == 1; }

static const char *run(const jkv::Call &call) {
  jkv::Job job;
  jkv::Scratch memory;
  if (const char *error = prepare(job, call, 3, memory)) return error;
  for (int phase = 0; phase < jkv::kPhases; phase++)
    for (int64_t item = 0; item < count_items(job, phase); item++) {
      jkv::Scratch scratch;  // a new one, which is no larger than this item asks for
      jkv::current_path().run[phase](job, item, scratch);
    }
  return nullptr;
}

int main(int, char **arguments) {
  if (!jkv_use_path(arguments[1])) return 3;
  for (uint64_t count, length; read_length(count);) {
    std::vector<std::vector<char>> strings(count);
    for (auto &string : strings) {
      if (!read_length(length)) return 2;
      string.resize(length);
      if (length && fread(string.data(), length, 1, stdin) != 1) return 2;
    }
    std::vector<jkv::Buffer> buffers;
    for (size_t i = 1; i < count; i++) buffers.push_back({strings[i].data(), strings[i].size()});
    if (const char *error = run({strings[0].data(), strings[0].size(), buffers.data(), buffers.size()}))
      return fputs(error, stderr), 1;
    for (const jkv::Buffer &buffer : buffers)
      if (buffer.bytes) fwrite(buffer.data, 1, buffer.bytes, stdout);
  }
}
