// Where the elements of a region lie in their parent.
#pragma once

#include <cstdint>

#include "tf_sparse_ops/core/dtype.h"

namespace tso {

// The most axes that one part of a region may have once neighbours are merged.
constexpr int kMaxAxes = 8;

// A strided box, walked in row-major order.
struct Axes {
  int rank = 0;
  int64_t count = 1;  // The product of the sizes.
  int64_t size[kMaxAxes] = {};
  int64_t stride[kMaxAxes] = {};

  TSO_HOST_DEVICE int64_t Offset(int64_t index) const {
    if (rank <= 1) return index * stride[0];
    int64_t offset = 0;
    // Each division is dozens of instructions, in every GPU kernel.
    TSO_NO_UNROLL
    for (int axis = rank - 1; axis > 0; --axis) {
      const int64_t rest = index / size[axis];
      offset += (index - rest * size[axis]) * stride[axis];
      index = rest;
    }
    return offset + index * stride[0];
  }

  // A run is a stretch along the last axis.
  int64_t RunLength() const { return rank == 0 ? 1 : size[rank - 1]; }
  int64_t RunStride() const { return rank == 0 ? 1 : stride[rank - 1]; }
};

// A region has the shape [outer, ids, inner]. Each id names a place in the `keyed` box, and the
// row-major index of that place is its key. A region with no index set has one id, of key 0.
// Arrays shaped like the region, such as the gradient, are called dense.
struct Region {
  int64_t offset = 0;
  Axes outer, keyed, inner;
  int64_t ids = 1;

  bool gathered = false;         // If false, id j has key j and no index array is read.
  int coordinates = 0;           // Numbers per id.
  int64_t limit[kMaxAxes] = {};  // The size of the axis that each coordinate indexes.

  // For per-row state shaped like the parent: key k is the parent's row first_row + k * row_step.
  int64_t first_row = 0, row_step = 1;

  TSO_HOST_DEVICE int64_t Count() const { return outer.count * ids * inner.count; }

  TSO_HOST_DEVICE int64_t ParentOffset(int64_t outer_index, int64_t key) const {
    return offset + outer.Offset(outer_index) + keyed.Offset(key);
  }

  TSO_HOST_DEVICE int64_t DenseOffset(int64_t outer_index, int64_t position) const {
    return (outer_index * ids + position) * inner.count;
  }

  // The key of the id at `position`, or keyed.count if it is out of range.
  TSO_HOST_DEVICE int64_t Key(const Buffer& indices, int64_t position) const {
    uint64_t key = 0;
    TSO_UNROLL
    for (int c = 0; c < kMaxAxes; ++c) {
      if (c >= coordinates) break;
      const uint64_t index = indices.GetInteger(position * coordinates + c);
      if (index >= static_cast<uint64_t>(limit[c])) return keyed.count;
      key = key * limit[c] + index;
    }
    return key;
  }
};

// A region that serves only to check `ids` ids against `limit`.
inline Region ListOfIds(int64_t ids, int64_t limit) {
  Region region;
  region.gathered = true;
  region.ids = ids;
  region.coordinates = 1;
  region.limit[0] = region.keyed.count = limit;
  return region;
}

}  // namespace tso
