// The hash of a key, and a hash of each row of an array, by which deltas find the changed rows.
//
// Saved files hold these numbers, so they must never change. docs/ops.md has the formula.
#pragma once

#include "tf_sparse_ops/core/platform.h"

namespace tso {

// No two keys share a hash. The constants are those of SplitMix64.
TSO_HOST_DEVICE uint64_t HashKey(uint64_t key) {
  key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
  key = (key ^ key >> 27) * 0x94d049bb133111eb;
  return key ^ key >> 31;
}

struct HashJob {
  const void* data = nullptr;
  int64_t rows = 0, row_bytes = 0;
  int word_bytes = 4;  // 1, 2 or 4. A row is read as unsigned numbers of this size.
  uint64_t salt = 0;
  uint64_t *hashes = nullptr, *digest = nullptr;  // The results: one for each row, and one.

  // What the word at `place` in a row is multiplied by.
  static TSO_HOST_DEVICE uint64_t Factor(int64_t place) { return HashKey(place + 1) | 1; }

  // What a row adds to the digest, once it has its hash.
  TSO_HOST_DEVICE uint64_t Term(int64_t row) const {
    return row_bytes > 0 ? HashKey(hashes[row] + HashKey(salt + row)) : 0;
  }
};

}  // namespace tso
