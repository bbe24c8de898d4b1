// A hash of each row of an array, by which a chain of deltas finds the rows that have changed.
//
// Saved files hold these numbers, so they must never change. docs/ops.md has the formula.
#pragma once

#include <cstdint>

#include "tf_sparse_ops/cpu/threads.h"

namespace tso::cpu {

struct HashJob {
  const void* data = nullptr;
  int64_t rows = 0, row_bytes = 0;
  int word_bytes = 4;  // 1, 2 or 4. A row is read as unsigned numbers of this size.
  uint64_t salt = 0;
  uint64_t* hashes = nullptr;
};

// Fills `hashes`, and returns the digest of the array, which also depends on `salt`.
uint64_t HashRows(const HashJob& job, const Threads& threads);

}  // namespace tso::cpu
