// The work that a device is asked to do. Shapes and dtypes have been checked; ids have not.
#pragma once

#include "tf_sparse_ops/core/region.h"
#include "tf_sparse_ops/core/rule_list.h"

namespace tso {

constexpr int kMaxSlots = 3;
constexpr int kMaxScalars = 8;
constexpr int kMaxFlags = 2;

// Copies a region to a dense array or back, bit for bit. Of repeated ids the last is written.
// A skipped id reads as zeros.
struct CopyJob {
  Region region;
  Buffer indices, parent, dense;
  bool to_parent = false;
  bool skip_bad_ids = false;  // A GPU always skips them.

  // For a write of integers: 1 adds to the parent and -1 subtracts from it, with wrap-around. Every
  // copy of a repeated id then counts.
  int sign = 0;
};

// The scalars stay in the device's memory, so that a GPU never waits for the host to read them.
struct Arguments {
  Buffer scalars[kMaxScalars];
  bool flags[kMaxFlags] = {};
  Buffer weight_decay;
  rules::History history;
};

// Runs a rule over a region. Arithmetic is in double for a double variable and otherwise in float.
struct UpdateJob {
  RuleId rule = RuleId::kAdd;
  Region region;
  Buffer indices, var, slots[kMaxSlots], row_slot, grad;
  Arguments arguments;
  bool slots_like_parent = false;  // Or else dense.
  bool skip_bad_ids = false;

  // For a row rule: if set, the new values of `var` go to this dense array and nothing else is
  // written. A skipped id gives zeros.
  Buffer preview;

  TSO_HOST_DEVICE int64_t RowSlotOffset(int64_t key, int64_t position) const {
    return slots_like_parent ? region.first_row + key * region.row_step : position;
  }
};

}  // namespace tso
