// A bag is a run of ids whose rows are summed into one. Its gradient is one row too.
#pragma once

#include "tf_sparse_ops/core/dtype.h"

namespace tso {

struct Bags {
  Buffer splits;  // Bag b holds the ids from splits[b] up to splits[b + 1]. Null if there are none.
  Buffer weights;  // If not null, a factor for each id, in the arithmetic type.
  int64_t count = 0;

  // A GPU does not check `splits`, so this keeps any value among the `ids`.
  TSO_HOST_DEVICE int64_t Start(int64_t bag, int64_t ids) const {
    return Min(Max<int64_t>(splits.GetInteger(bag), 0), ids);
  }

  // The bag of the id at `position`. Ids after the last bag count as part of it.
  TSO_HOST_DEVICE int64_t Of(int64_t position) const {
    int64_t low = 0, high = count - 1;
    while (low < high) {
      const int64_t middle = (low + high + 1) / 2;
      if (splits.GetInteger(middle) <= position) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// Reads the rows of a matrix by bags. A skipped id reads as zeros.
struct BagJob {
  Buffer table, indices;
  int64_t rows = 0, width = 0, ids = 0;
  Bags bags;
  bool skip_bad_ids = false;  // A GPU always skips them.

  // [bags, width], in the table's dtype or in its arithmetic type. Without `dots` it receives each
  // bag's weighted sum.
  Buffer pooled;
  // If set, it receives for each id the dot product of its row with its bag's row of `pooled`.
  Buffer dots;

  Buffer factors = {};  // If set, each sum is multiplied by one of these.
  Buffer scales = {};   // For sums of an int8 table: what each row is divided by.

  // What the row `row`, of the id at `position`, is multiplied by in its bag's sum.
  template <typename Real, bool kHasScales>
  TSO_HOST_DEVICE Real Weight(int64_t position, int64_t row) const {
    const Real weight = bags.weights.data ? bags.weights.As<Real>()[position] : 1;
    return kHasScales ? weight / static_cast<Real>(scales.Get(row)) : weight;
  }

  // The row of the id at `position`, or -1.
  TSO_HOST_DEVICE int64_t Row(int64_t position) const {
    const int64_t id = indices.GetInteger(position);
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(rows) ? id : -1;
  }
};

}  // namespace tso
