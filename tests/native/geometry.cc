#include "tests/native/geometry.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace tso::test {
namespace {

constexpr int64_t kEnd = INT64_MAX;

// Python's range(size)[begin:end:step].
std::vector<int64_t> Slice(int64_t size, __int128 begin, __int128 end, __int128 step) {
  if (begin < 0) begin += size;
  if (end < 0) end += size;
  std::vector<int64_t> picked;
  if (step > 0) {
    for (auto i = begin < 0 ? 0 : begin; i < end && i < size; i += step) picked.push_back(i);
  } else {
    for (auto i = begin < size ? begin : size - 1; i > end && i >= 0; i += step)
      picked.push_back(i);
  }
  return picked;
}

std::vector<int64_t> AxisOf(const Geometry& g, size_t axis) {
  if (axis >= g.spec.begin.size()) return Slice(g.parent[axis], 0, kEnd, 1);
  return Slice(g.parent[axis], g.spec.begin[axis], g.spec.end[axis], g.spec.strides[axis]);
}

Geometry Box(Shape parent, Shape begin, Shape end, Shape strides) {
  Geometry g;
  g.parent = parent;
  g.spec.begin = begin;
  g.spec.end = end;
  g.spec.strides = strides;
  return g;
}

// Slices the next axis, which keeps at least one element.
void SliceNextAxis(Geometry& g, Random& random) {
  const int64_t size = g.parent[g.spec.begin.size()], step = random.Pick({1, 1, 2, 3, -1, -1, -2});
  const int64_t low = random.Int(0, (size - 1) / 3), high = size - 1 - random.Int(0, size / 3);
  g.spec.begin.push_back(step > 0 ? low : high);
  g.spec.end.push_back(step > 0 ? high + 1 : low - 1 - size);
  g.spec.strides.push_back(step);
}

Geometry Strided(Shape parent, int64_t sliced_axes, Random& random) {
  Geometry g = Box(parent, {}, {}, {});
  for (int64_t axis = 0; axis < sliced_axes; ++axis) SliceNextAxis(g, random);
  return g;
}

std::vector<int64_t> Draw(int64_t count, int64_t limit, Random& random) {
  std::vector<int64_t> ids(count);
  for (int64_t& id : ids) id = random.Int(0, limit - 1);
  return ids;
}

// Adds up to `count` ids on `axes`.
Geometry Index(Geometry g, Shape axes, int64_t count, bool distinct, Random& random) {
  Shape limits;
  for (int64_t axis : axes) limits.push_back(AxisOf(g, axis).size());
  std::set<Shape> seen;
  int64_t kept = 0;
  for (int64_t n = 0; n < count; ++n) {
    Shape id;
    for (int64_t limit : limits) id.push_back(random.Int(0, limit - 1));
    if (!seen.insert(id).second && distinct) continue;
    g.ids.insert(g.ids.end(), id.begin(), id.end());
    ++kept;
  }
  g.spec.index_axes = axes;
  g.spec.indices_shape = {kept};
  if (axes.size() != 1 || random.OneIn(4)) g.spec.indices_shape.push_back(axes.size());
  return g;
}

Geometry Coordinates(Random& random) {
  Shape parent{random.Int(2, 4), random.Int(1, 4), random.Int(2, 4), random.Pick({3, 8})}, axes;
  for (int64_t axis = 0; axis < 4; ++axis) {
    if (!random.OneIn(axis == 3 ? 1 + random.OneIn(2) : 3)) axes.push_back(axis);
  }
  Geometry g = Strided(parent, random.Int(0, 4), random);
  const int64_t count = random.Int(1, 8);
  g = Index(g, axes, count, random.OneIn(2), random);
  g.spec.index_position = random.Int(-1, 4 - axes.size());
  return g;
}

Geometry Frequent(Shape parent, int64_t axis, int64_t copies, int64_t others, Random& random) {
  std::vector<int64_t> ids = Draw(others, parent[axis], random);
  ids.insert(ids.end(), copies, parent[axis] / 2);
  random.Shuffle(ids);
  return Gather(parent, axis, ids);
}

}  // namespace

std::string Geometry::Describe() const {
  return "parent " + ToText(parent) + " begin " + ToText(spec.begin) + " end " + ToText(spec.end) +
         " strides " + ToText(spec.strides) + " index_axes " + ToText(spec.index_axes) +
         " indices " + ToText(spec.indices_shape) + " position " + ToText(spec.index_position);
}

int64_t Product(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Geometry Gather(Shape parent, int64_t axis, std::vector<int64_t> ids) {
  Geometry g = Box(parent, {}, {}, {});
  g.spec.index_axes = {axis};
  g.spec.indices_shape = {static_cast<int64_t>(ids.size())};
  g.ids = ids;
  return g;
}

Geometry MakeGeometry(Kind kind, Random& random) {
  const int64_t width = random.Pick({1, 2, 3, 4, 7, 8, 8, 9, 12, 16, 16, 24, 33});
  const int64_t count = random.Int(1, 12), step = random.Pick({1, 2, -1, -2});
  const bool coin = random.OneIn(2);
  switch (kind) {
    case Kind::kWhole:
      if (random.OneIn(10)) return Box({}, {}, {}, {});
      return Box({random.Int(1, 3), coin ? width : random.Int(1, 300)}, {}, {}, {});
    case Kind::kAlignedBox:
      return Box({3, 5, 32}, {coin, step > 0 ? 1 : -1, 8},
                 {kEnd, step > 0 ? kEnd : 0, 24 + coin * 8}, {1, step, 1});
    case Kind::kNearlyAlignedBox: {
      const int64_t which = random.Int(0, 3), error = random.Pick({1, 2, 4});
      const int64_t first = 8 + error * (which == 0), length = 16 + error * (which == 1);
      if (which == 3) return Box({3, 32}, {0, 24}, {kEnd, 8}, {1, -1});
      return Box({4, 32 + error * (which == 2)}, {0, first}, {kEnd, first + length}, {1, 1});
    }
    case Kind::kStrided: {
      Shape parent(random.Int(0, 3));
      for (int64_t& size : parent) size = random.Int(1, 5);
      parent.push_back(width);
      return Strided(parent, parent.size(), random);
    }
    case Kind::kRows:
      return Index(Strided({20, width}, random.Int(0, 2), random), {0}, count, true, random);
    case Kind::kRepeatedRows:
      return Index(Strided({5, width}, coin, random), {0}, count + 5, false, random);
    case Kind::kFrequentRow:
      return Frequent({5, random.Pick({1, 3, 8})}, 0, random.Int(32, 100), count - 1, random);
    case Kind::kColumns:
      return Index(Strided({6, 17}, random.Int(0, 2), random), {1}, count, coin, random);
    case Kind::kMiddleAxis:
      if (random.OneIn(4)) return Frequent({2, 3, 8}, 1, 64, count, random);
      return Index(Strided({3, 6, width}, random.Int(0, 2), random), {1}, 4, coin, random);
    case Kind::kCoordinates:
      return Coordinates(random);
    case Kind::kBadIds: {
      Geometry g =
          MakeGeometry(random.Pick<Kind>({Kind::kRows, Kind::kRepeatedRows, Kind::kFrequentRow,
                                          Kind::kColumns, Kind::kMiddleAxis, Kind::kCoordinates}),
                       random);
      if (g.ids.empty()) return Gather({0, width}, 0, {0, 1});
      for (int64_t n = random.Pick({1, 2, 80}); n > 0; --n) {
        const int64_t at = random.Int(0, g.ids.size() - 1);
        const int64_t limit = AxisOf(g, g.spec.index_axes[at % g.spec.index_axes.size()]).size();
        g.ids[at] = random.Pick({-1, limit, limit, INT32_MAX, INT32_MIN,
                                 coin ? random.Pick({INT64_MAX, INT64_MIN, 1LL << 32}) : -2});
      }
      return g;
    }
    default:
      if (coin) return random.OneIn(2) ? Gather({4, width}, 0, {}) : Gather({4, 0}, 0, {1, 3});
      return random.OneIn(2) ? Box({4, width}, {3}, {1}, {1}) : Box({4, 0, width}, {}, {}, {});
  }
}

std::vector<Geometry> LargeGeometries(Random& random) {
  return {
      Box({150001}, {}, {}, {}),
      Box({300, 700}, {-1, 8}, {0, 608}, {-1, 1}),
      Box({130, 2, 1100}, {0, 0, 1}, {kEnd, kEnd, kEnd}, {1, 1, 2}),
      Box({30000, 7}, {0, 1}, {kEnd, 6}, {1, 1}),
      Index(Box({5000, 40}, {}, {}, {}), {0}, 9000, true, random),
      Index(Box({3, 300, 300}, {}, {}, {}), {1, 2}, 9000, false, random),
      Frequent({9, 1200}, 0, 70, 50, random),
      Frequent({2, 40, 8}, 1, 3300, 900, random),
      Frequent({60, 3}, 0, 67700, 3000, random),
      Frequent({5, 8}, 0, 32768, 0, random),
  };
}

Selection Select(const Geometry& g) {
  const Shape& axes = g.spec.index_axes;
  const int64_t rank = g.parent.size(), coordinates = axes.size();

  // For each axis of the region, what each of its indices adds to the offset.
  std::vector<std::vector<int64_t>> terms, indexed;
  for (int64_t axis = 0; axis < rank; ++axis) {
    std::vector<int64_t> term = AxisOf(g, axis);
    for (int64_t& i : term) i *= Product(Shape(g.parent.begin() + axis + 1, g.parent.end()));
    (std::count(axes.begin(), axes.end(), axis) ? indexed : terms).push_back(term);
  }

  Selection selection;
  if (g.gathered()) {
    std::vector<int64_t> term;
    std::set<Shape> seen;
    for (int64_t n = 0; n < g.spec.indices_shape[0]; ++n) {
      const Shape id(g.ids.begin() + n * coordinates, g.ids.begin() + (n + 1) * coordinates);
      int64_t sum = 0;
      for (int64_t c = 0; c < coordinates && sum >= 0; ++c) {
        sum = static_cast<uint64_t>(id[c]) < indexed[c].size() ? sum + indexed[c][id[c]] : -1;
      }
      selection.has_bad_id |= sum < 0;
      selection.has_repeat |= sum >= 0 && !seen.insert(id).second;
      term.push_back(sum);
    }
    int64_t position = axes.empty() ? 0 : axes[0];
    for (int64_t c = 1; c < coordinates; ++c) position *= axes[c] == axes[c - 1] + 1;
    if (g.spec.index_position >= 0) position = g.spec.index_position;
    terms.insert(terms.begin() + position, term);
  }

  selection.offsets = {0};
  for (const std::vector<int64_t>& term : terms) {
    selection.shape.push_back(term.size());
    std::vector<int64_t> longer;
    for (int64_t start : selection.offsets) {
      for (int64_t add : term) longer.push_back(start < 0 || add < 0 ? -1 : start + add);
    }
    selection.offsets = longer;
  }
  return selection;
}

}  // namespace tso::test
