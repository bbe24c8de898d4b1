// The loops of a BagJob, for callers that share their threads among several jobs.
#pragma once

#include "tf_sparse_ops/core/bags.h"

namespace tso::cpu {

// Works on the bags from `begin` up to `end`, or for dot products on those ids.
using BagLoop = void (*)(const BagJob& job, int64_t begin, int64_t end);

BagLoop LoopFor(const BagJob& job);

// How many of those make a piece of parallel work.
int64_t GrainOf(const BagJob& job);

}  // namespace tso::cpu
