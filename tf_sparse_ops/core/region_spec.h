// Turns the region arguments of an op into a checked Region.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tf_sparse_ops/core/region.h"
#include "tf_sparse_ops/core/status.h"

namespace tso {

using Shape = std::vector<int64_t>;

// The arguments as docs/ops.md describes them. Nothing here is trusted.
struct RegionSpec {
  std::vector<int64_t> begin, end, strides;
  Shape indices_shape = {0};
  std::vector<int64_t> index_axes;
  int64_t index_position = -1;
  std::optional<Shape> region_shape;

  // For rules with per-row state: make each row of the region one id.
  bool by_rows = false;

  // 2 for complex numbers. The Region then counts reals, while shapes count elements.
  int64_t reals_per_element = 1;
};

// The shape of the region. A size of -1 in `parent` or `indices_shape` is unknown, and makes the
// sizes that depend on it -1 as well.
Status RegionShape(const Shape& parent, const RegionSpec& spec, Shape* shape);

// The geometry and shape of the region in a parent whose shape is fully known.
Status ResolveRegion(const Shape& parent, const RegionSpec& spec, Region* region, Shape* shape);

}  // namespace tso
