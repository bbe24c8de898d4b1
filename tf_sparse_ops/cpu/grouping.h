// Checks ids and groups the equal ones.
#pragma once

#include "tf_sparse_ops/core/bags.h"
#include "tf_sparse_ops/core/entries.h"
#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cpu/scratch.h"

namespace tso::cpu {

// Names the first id that is out of range.
Status CheckIds(const Region& region, const Buffer& indices);

// With `skip_bad_ids`, ids may follow the last bag, as padding does.
Status CheckSplits(const Bags& bags, int64_t ids, bool skip_bad_ids);

class Grouping {
 public:
  // Unsorted entries never count as repeats, which suits reading.
  Status Build(const Region& region, const Buffer& indices, bool skip_bad_ids, bool sort);

  // Lets the entries tell their bag. `bags` has been checked.
  Status AddBags(const Bags& bags);

  // The same for a gradient that is shaped like the variable.
  Status AddOwnRows(int64_t rows);

  // Names an id in range that repeats.
  Status CheckDistinct(const Region& region, const Buffer& indices) const;

  const Entries& entries() const { return entries_; }

 private:
  Status Sort(int key_bits);

  Entries entries_;
  Scratch<uint64_t> words_, spare_;
  Scratch<int32_t> bag_of_;
};

}  // namespace tso::cpu
