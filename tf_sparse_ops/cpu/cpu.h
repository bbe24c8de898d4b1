// The CPU back end. A call that fails has written nothing.
#pragma once

#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cpu/threads.h"

namespace tso::cpu {

Status Copy(const CopyJob& job, const Threads& threads);
Status Update(const UpdateJob& job, const Threads& threads);

}  // namespace tso::cpu
