#include "tf_sparse_ops/core/region_spec.h"

#include <algorithm>

namespace tso {
namespace {

struct Range {
  int64_t first, size, step;
};

// Python's slice(begin, end, step) on an axis of `size` elements.
Range Clamp(int64_t begin, int64_t end, int64_t step, int64_t size) {
  if (size < 0) return {0, -1, 1};
  const int64_t low = step > 0 ? 0 : -1;
  const auto clamp = [&](int64_t i) { return std::clamp(i < 0 ? i + size : i, low, size + low); };
  const int64_t first = clamp(begin);
  const int64_t span = step > 0 ? clamp(end) - first : first - clamp(end);
  if (span <= 0) return {0, 0, 1};
  const uint64_t magnitude = step > 0 ? step : 0 - static_cast<uint64_t>(step);
  const int64_t count = (span - 1) / magnitude + 1;
  return {first, count, count == 1 ? 1 : step};  // An unused step may be huge.
}

// The product of the sizes that are not -1. Like TensorFlow, refuses overflow even beside a zero.
bool Multiply(const Shape& shape, int64_t* product) {
  int64_t nonzero = 1;
  for (int64_t size : shape) {
    if (size > 0 && __builtin_mul_overflow(nonzero, size, &nonzero)) return false;
  }
  *product = std::count(shape.begin(), shape.end(), 0) ? 0 : nonzero;
  return true;
}

// The region axis by axis, before any are merged.
struct Layout {
  std::vector<Range> ranges;
  std::vector<int64_t> strided_axes;
  bool gathered = false;
  int64_t position = 0;  // How many strided axes come before the ids.
};

Status SelectRanges(const Shape& parent, const RegionSpec& spec, Layout* layout) {
  const size_t given = spec.begin.size();
  if (spec.end.size() != given || spec.strides.size() != given || given > parent.size()) {
    return InvalidArgument("begin = ", spec.begin, ", end = ", spec.end,
                           " and strides = ", spec.strides,
                           " must have one length, at most the rank of shape ", parent, ".");
  }
  for (size_t axis = 0; axis < parent.size(); ++axis) {
    if (axis < given && spec.strides[axis] == 0) {
      return InvalidArgument("strides[", axis, "] = 0; a stride cannot be zero.");
    }
    layout->ranges.push_back(
        axis < given ? Clamp(spec.begin[axis], spec.end[axis], spec.strides[axis], parent[axis])
                     : Range{0, parent[axis], 1});
  }
  return {};
}

Status SelectIndexAxes(const Shape& parent, const RegionSpec& spec, Layout* layout) {
  const std::vector<int64_t>& axes = spec.index_axes;
  const int64_t rank = parent.size(), count = axes.size();
  for (int64_t i = 0; i < count; ++i) {
    if (axes[i] < 0 || axes[i] >= rank || (i > 0 && axes[i] <= axes[i - 1]) || i >= kMaxAxes) {
      return InvalidArgument("index_axes = ", axes, " must be at most ", kMaxAxes,
                             " increasing axes of shape ", parent, ".");
    }
  }
  const Shape& shape = spec.indices_shape;
  const bool is_vector = shape.size() == 1 && (count == 1 || (count == 0 && shape[0] <= 0));
  const bool is_matrix = shape.size() == 2 && (shape[1] == count || shape[1] < 0);
  if (!is_vector && !is_matrix) {
    return InvalidArgument("indices has shape ", shape, ", but index_axes = ", axes, " needs ",
                           count == 0 ? "[0]" : (count == 1 ? "[n]" : "[n," + ToText(count) + "]"),
                           ".");
  }
  layout->gathered = count > 0 || is_matrix;
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (!std::count(axes.begin(), axes.end(), axis)) layout->strided_axes.push_back(axis);
  }
  if (spec.index_position < -1 || spec.index_position > rank - count) {
    return InvalidArgument("index_position = ", spec.index_position, " is not in [-1, ",
                           rank - count, "].");
  }
  if (layout->gathered) {
    const bool adjacent = count > 0 && axes.back() - axes.front() == count - 1;
    layout->position = spec.index_position >= 0 ? spec.index_position : (adjacent ? axes[0] : 0);
  }
  return {};
}

Status Reshape(const Shape& wanted, Shape* shape) {
  const auto unknown = [](const Shape& s) { return std::count(s.begin(), s.end(), -1); };
  int64_t have = 0, want = 0;
  bool fits = Multiply(*shape, &have) && Multiply(wanted, &want) && unknown(wanted) <= 1;
  for (int64_t size : wanted) fits &= size >= -1;
  Shape result = wanted;
  if (fits && !unknown(*shape)) {
    fits = unknown(wanted) && want > 0 ? have % want == 0 : have == want;
    std::replace(result.begin(), result.end(), int64_t{-1}, want > 0 ? have / want : 0);
  }
  if (!fits) {
    return InvalidArgument("region_shape = ", wanted, " does not fit a region of shape ", *shape,
                           ".");
  }
  *shape = result;
  return {};
}

Status Select(const Shape& parent, const RegionSpec& spec, Layout* layout, Shape* shape) {
  TSO_RETURN_IF_ERROR(SelectRanges(parent, spec, layout));
  TSO_RETURN_IF_ERROR(SelectIndexAxes(parent, spec, layout));
  shape->clear();
  for (int64_t axis : layout->strided_axes) shape->push_back(layout->ranges[axis].size);
  if (layout->gathered) shape->insert(shape->begin() + layout->position, spec.indices_shape[0]);
  int64_t count;
  const auto fits = [&](Shape sizes) {
    sizes.push_back(spec.reals_per_element);
    return Multiply(sizes, &count);
  };
  if (!fits(parent) || !fits(*shape)) {
    return InvalidArgument("A region of shape ", *shape, " in shape ", parent, " is too large.");
  }
  return spec.region_shape ? Reshape(*spec.region_shape, shape) : Status{};
}

// Adds an innermost axis, merged into the last one where the two are evenly spaced as one.
Status Append(int64_t size, int64_t stride, Axes* axes) {
  axes->count *= size;
  if (size <= 1) return {};
  int64_t extent;
  if (axes->rank > 0 && !__builtin_mul_overflow(size, stride, &extent) &&
      axes->stride[axes->rank - 1] == extent) {
    axes->size[axes->rank - 1] *= size;
  } else if (axes->rank == kMaxAxes) {
    return InvalidArgument("The region has more than ", kMaxAxes, " separately strided axes.");
  } else {
    axes->size[axes->rank++] = size;
  }
  axes->stride[axes->rank - 1] = stride;
  return {};
}

}  // namespace

Status RegionShape(const Shape& parent, const RegionSpec& spec, Shape* shape) {
  Layout layout;
  return Select(parent, spec, &layout, shape);
}

Status ResolveRegion(const Shape& parent, const RegionSpec& spec, Region* region, Shape* shape) {
  Layout layout;
  TSO_RETURN_IF_ERROR(Select(parent, spec, &layout, shape));
  *region = Region();
  region->gathered = layout.gathered;
  if (layout.gathered) region->ids = spec.indices_shape[0];

  std::vector<int64_t> keyed_axes = spec.index_axes;
  if (spec.by_rows && !parent.empty()) {
    if (layout.position != 0) {
      return InvalidArgument(
          "This op keeps state per row, so indices must select rows, but they "
          "make axis ",
          layout.position, " of the region.");
    }
    if (!layout.gathered) {
      keyed_axes = {0};
      layout.strided_axes.erase(layout.strided_axes.begin());
      region->ids = layout.ranges[0].size;
    }
    region->first_row = layout.ranges[0].first;
    region->row_step = layout.ranges[0].step;
  }

  std::vector<int64_t> stride(parent.size());
  int64_t pitch = spec.reals_per_element;
  for (int64_t axis = parent.size(); axis-- > 0; pitch *= parent[axis]) {
    region->offset += layout.ranges[axis].first * pitch;
    stride[axis] = layout.ranges[axis].step * pitch;
  }
  for (int64_t axis : keyed_axes) {
    region->limit[region->coordinates++] = layout.ranges[axis].size;
    TSO_RETURN_IF_ERROR(Append(layout.ranges[axis].size, stride[axis], &region->keyed));
  }
  int64_t seen = 0;
  for (int64_t axis : layout.strided_axes) {
    Axes* part = seen++ < layout.position ? &region->outer : &region->inner;
    TSO_RETURN_IF_ERROR(Append(layout.ranges[axis].size, stride[axis], part));
  }
  TSO_RETURN_IF_ERROR(Append(spec.reals_per_element, 1, &region->inner));
  if (region->gathered && region->Count() > 0 &&
      BitsFor(region->keyed.count) + BitsFor(region->ids) > 64) {
    return InvalidArgument("indices holds ", region->ids, " ids into ", region->keyed.count,
                           " places, which is too many for one call.");
  }
  return {};
}

}  // namespace tso
