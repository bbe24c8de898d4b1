// Hashes the rows of an array on the CPU.
#pragma once

#include "tf_sparse_ops/core/hashing.h"
#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cpu/threads.h"

namespace tso::cpu {

Status HashRows(const HashJob& job, const Threads& threads);

}  // namespace tso::cpu
