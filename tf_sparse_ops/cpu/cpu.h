// The CPU back end. A call that fails has written nothing.
#pragma once

#include <vector>

#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/core/lookup.h"
#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cpu/threads.h"

namespace tso::cpu {

Status Copy(const CopyJob& job, const Threads& threads);
Status Pool(const BagJob& job, const Threads& threads);

// After an error, `failed` is the number of the job that it is about.
Status LookUp(const std::vector<LookupJob>& jobs, const Threads& threads, int64_t* failed);

// Checks the ids of all jobs before it writes for any. Jobs on one variable run in their order,
// and the others share the threads.
Status Update(const std::vector<UpdateJob>& jobs, const Threads& threads);

}  // namespace tso::cpu
