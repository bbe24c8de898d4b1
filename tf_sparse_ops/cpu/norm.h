// The squared norm of a job's gradient, in which the terms of a repeated id are summed first.
#pragma once

#include "tf_sparse_ops/core/entries.h"
#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cpu/threads.h"

namespace tso::cpu {

// Sets `job.norm`. The region must not be empty, and `entries` are its sorted ids with their bags.
Status WriteNorm(const UpdateJob& job, const Entries& entries, const Threads& threads);

}  // namespace tso::cpu
