// Checks of the jobs of a recommender's step. Each runs on the CPU and on the grid.
#pragma once

#include "tests/native/options.h"
#include "tf_sparse_ops/core/hashing.h"
#include "tf_sparse_ops/core/lookup.h"

namespace tso::test {

using RunLookups = std::function<Status(const std::vector<LookupJob>&)>;

// Both stages of lookups with every option, in floats and in int8, against float64.
void CheckLookups(const RunLookups& run);

// The hashes of rows and their digest, against the formula of docs/ops.md.
void CheckHashes(const std::function<Status(const HashJob&)>& run);

// Bags that are sent to workers and answered in pieces, against their sums. Only the CPU has this.
void CheckRouting();

// The norm of a gradient with a row for each bag, and an update that clips it, against float64.
void CheckNormsAndClipping(const RunUpdates& run);

}  // namespace tso::test
