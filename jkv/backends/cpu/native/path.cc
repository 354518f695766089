// One vector path. This file is compiled once for each, with its instruction set, and with its name as JKV_PATH.
#include "attend.h"
#include "encode.h"
#include "finish.h"

#define JKV_TEXT_OF(name) #name
#define JKV_TEXT(name) JKV_TEXT_OF(name)

namespace {

// Each kind of item lays its memory out twice, first to count the bytes.
template <class Kind>
void run(const jkv::Job &job, int64_t item, jkv::Scratch &scratch) {
  Arena counting(nullptr);
  Kind{job, counting};
  Arena memory(scratch.at_least(counting.used()));
  Kind{job, memory}.run(item);
}

}  // namespace

namespace jkv {
extern const Path JKV_PATH = {JKV_TEXT(JKV_PATH), {run<Encoder>, run<Attention>, run<Finisher>}};
}
