// The work that a device is asked to do. Shapes and dtypes have been checked; ids have not.
#pragma once

#include "tf_sparse_ops/core/bags.h"
#include "tf_sparse_ops/core/region.h"
#include "tf_sparse_ops/core/rounding.h"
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

  // If set, `grad` has one row for each bag of ids. The region has no outer axis then.
  Bags bags;

  // If set, `grad` is shaped like `var`, whose rows the ids pick. Those rows of `grad` are zeros
  // afterwards, and no other job may use it. Of `bags`, only the weights count.
  bool grad_like_parent = false;

  // With bags: if set, a scalar to which each element of an id's summed gradient is clipped.
  Buffer clip_value;

  // With bags: if set, this one double gets the squared norm of the summed gradient, and nothing
  // else is written. The job needs no variable then.
  Buffer norm;

  Rounding rounding;  // Of `var`.

  // If set, slots that are not like the parent have `slot_rows` in place of the region's ids, and
  // this tells the one for each id. That is how a slice takes a sparse gradient.
  Buffer slot_indices;
  int64_t slot_rows = 0;

  // Whether an id's row of `grad` is not at its position. `GradientRow` then tells where it is.
  TSO_HOST_DEVICE bool SharesGradientRows() const { return grad_like_parent || bags.splits.data; }
  TSO_HOST_DEVICE int64_t GradientRow(int64_t position) const {
    if (!grad_like_parent) return bags.Of(position);
    return Min(region.Key(indices, position), region.keyed.count - 1);
  }

  TSO_HOST_DEVICE int64_t SlotRow(int64_t position) const {
    if (!slot_indices.data) return position;
    return Min(Max<int64_t>(slot_indices.GetInteger(position), 0), slot_rows - 1);
  }

  // Where an id's elements start in a slot that is not like the parent.
  TSO_HOST_DEVICE int64_t SlotOffset(int64_t outer, int64_t position) const {
    const int64_t rows = slot_indices.data ? slot_rows : region.ids;
    return (outer * rows + SlotRow(position)) * region.inner.count;
  }

  TSO_HOST_DEVICE int64_t RowSlotOffset(int64_t key, int64_t position) const {
    return slots_like_parent ? region.first_row + key * region.row_step : SlotRow(position);
  }
};

}  // namespace tso
