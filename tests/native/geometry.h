// Random regions of every kind, and the elements that they select, found the slow way.
#pragma once

#include <string>

#include "tests/native/random.h"
#include "tf_sparse_ops/core/region_spec.h"

namespace tso::test {

struct Geometry {
  Shape parent;
  RegionSpec spec;
  std::vector<int64_t> ids;  // Row-major, of shape spec.indices_shape.

  bool gathered() const { return !spec.index_axes.empty() || spec.indices_shape.size() == 2; }
  std::string Describe() const;
};

enum class Kind {
  kWhole,  // One run, mostly with a tail after the last whole pack.
  kAlignedBox,
  kNearlyAlignedBox,  // One of the offset, the pitch and the length is off.
  kStrided,
  kRows,
  kRepeatedRows,
  kFrequentRow,
  kColumns,
  kMiddleAxis,
  kCoordinates,
  kBadIds,
  kEmpty,
  kCount,
};

Geometry MakeGeometry(Kind kind, Random& random);

// Gathers `ids` on one axis of the whole parent.
Geometry Gather(Shape parent, int64_t axis, std::vector<int64_t> ids);

// Regions big enough to be split among threads, one of which reaches every level of tile sums.
std::vector<Geometry> LargeGeometries(Random& random);

int64_t Product(const Shape& shape);

// What NumPy would select. Shares no arithmetic with the code under test.
struct Selection {
  Shape shape;
  std::vector<int64_t> offsets;  // In the parent, for each element. -1 under a bad id.
  bool has_bad_id = false, has_repeat = false;
};

Selection Select(const Geometry& geometry);

}  // namespace tso::test
