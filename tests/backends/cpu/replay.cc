// Runs the kernel's jobs without XLA, so that it can be sanitized or emulated: `replay PATH < jobs > arrays`.
//
// A job is a list of byte strings: its target, its description, and its arrays. The list and each string begin with
// their length. The output is every array after the job has run.
#include <cstdio>
#include <string>
#include <vector>

#include "job.h"

static bool read_length(uint64_t &length) { return fread(&length, sizeof length, 1, stdin) == 1; }

template <class Job>
static const char *run(const jkv::Call &call) {
  Job job;
  if (const char *error = prepare(job, call)) return error;
  for (int64_t item = 0; item < count_items(job); item++) {
    jkv::Scratch scratch;  // a new one, which is no larger than this job asks for
    run_item(jkv::current_path(), job, item, scratch);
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
    for (size_t i = 2; i < count; i++) buffers.push_back({strings[i].data(), strings[i].size() / 4});
    const jkv::Call call = {strings[1].data(), strings[1].size(), buffers.data(), buffers.size()};
    const bool attends = std::string(strings[0].begin(), strings[0].end()) == "jkv_attend";
    if (const char *error = attends ? run<jkv::Attention>(call) : run<jkv::Encoding>(call))
      return fputs(error, stderr), 1;
    for (const jkv::Buffer &buffer : buffers)
      if (buffer.size) fwrite(buffer.data, 4, buffer.size, stdout);
  }
}
