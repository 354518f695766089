// One vector path. This file is compiled once for each, with its instruction set, and with its name as JKV_PATH.
#include "attend.h"
#include "encode.h"

#define JKV_TEXT_OF(name) #name
#define JKV_TEXT(name) JKV_TEXT_OF(name)

namespace jkv {
extern const Path JKV_PATH = {
    JKV_TEXT(JKV_PATH),
    [](const Attention &job, int64_t item, Scratch &scratch) {
      Item(job, scratch.at_least(Item(job, nullptr).scratch_bytes())).attend(item);
    },
    [](const Encoding &job, int64_t item, Scratch &scratch) {
      Encoder(job, scratch.at_least(Encoder::scratch_bytes(job))).encode(item);
    },
};
}  // namespace jkv
