// A lookup as a layer makes it. Its first stage turns the layer's ids into rows and bags, and its
// second is the BagJob that sums those.
#pragma once

#include "tf_sparse_ops/core/bags.h"

namespace tso {

enum class Combiner : int32_t { kSum, kMean, kSqrtn };

struct LookupJob {
  // Its indices, splits and factors are results of the first stage. The first two are int64.
  BagJob sum;

  Buffer ids;
  Bags given;            // The bags of the ids. Without splits, each has `length` of them.
  int64_t length = 0;    // See `given`.
  int64_t limit = 0;     // Ids are below it.
  int64_t first_id = 0;  // That of the table's first row. The table may be one of several shards.
  Combiner combiner = Combiner::kSum;
  bool mask_zero = false;      // Whether id 0 is padding.
  bool from_end = false;       // Whether a negative id counts from `limit`.
  bool skip_bad_ids = false;   // A GPU always skips them.
  bool may_be_padded = false;  // Whether ids may follow the last bag. They stand for nothing.

  TSO_HOST_DEVICE int64_t Start(int64_t bag) const {
    return given.splits.data ? given.Start(bag, sum.ids) : bag * length;
  }

  // `id` as a number below `limit`, or else -1.
  TSO_HOST_DEVICE int64_t Counted(int64_t id) const {
    const int64_t counted = id < 0 && from_end ? id + limit : id;
    const bool is_padding = mask_zero & (id == 0);
    return !is_padding & (static_cast<uint64_t>(counted) < static_cast<uint64_t>(limit)) ? counted
                                                                                         : -1;
  }

  // The row of the table that `id` stands for, or -1.
  TSO_HOST_DEVICE int64_t RowOf(int64_t id) const {
    const int64_t row = Counted(id) - first_id;
    return static_cast<uint64_t>(row) < static_cast<uint64_t>(sum.rows) ? row : -1;
  }

  // Sets what the sum of a bag is multiplied by, if the combiner needs that.
  TSO_HOST_DEVICE void SetFactor(int64_t bag) const {
    int64_t count = 0;
    for (int64_t j = Start(bag), end = Start(bag + 1); j < end; ++j) {
      count += Counted(ids.GetInteger(j)) >= 0;
    }
    const double total = count, divisor = combiner == Combiner::kMean ? total : Sqrt(total);
    sum.factors.Set(bag, count > 0 ? 1 / divisor : 0);
  }
};

}  // namespace tso
