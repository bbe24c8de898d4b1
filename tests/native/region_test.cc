// ResolveRegion on extreme and malformed arguments.
#include "tests/native/check.h"
#include "tests/native/reference.h"
#include "tf_sparse_ops/cpu/cpu.h"

namespace tso::test {
namespace {

int64_t Extreme(Random& random) {
  if (random.OneIn(2)) return random.Int(-7, 7);
  return random.Pick({INT64_MIN, INT64_MIN + 1, INT32_MIN, -(1LL << 32), -(1LL << 62), INT32_MAX,
                      1LL << 31, 1LL << 32, 1LL << 62, INT64_MAX - 1, INT64_MAX});
}

void AddExtremeSlice(RegionSpec& spec, Random& random) {
  spec.begin.push_back(Extreme(random));
  spec.end.push_back(Extreme(random));
  const int64_t step = Extreme(random);
  spec.strides.push_back(step ? step : 1);
}

TEST(region, extreme_bounds_select_what_python_does) {
  Random random(1);
  for (int n = 0; n < 10000; ++n) {
    Geometry g;
    for (int64_t rank = random.Int(1, 3); rank > 0; --rank) {
      g.parent.push_back(random.Int(0, 6));
      if (!random.OneIn(3)) AddExtremeSlice(g.spec, random);
    }
    current_case = g.Describe();
    const Problem before = MakeCopy(g, DType::kFloat, random);
    Problem after = before;
    CHECK_OK(cpu::Copy(after.Copy(false), {}));
    CheckCopy(before, after, false, 0);
  }
}

TEST(region, whatever_is_accepted_lies_inside_the_parent) {
  Random random(2);
  int accepted = 0, refused = 0;
  const auto size = [&] { return Extreme(random) & (random.OneIn(2) ? 7 : INT64_MAX); };
  for (int n = 0; n < 100000; ++n) {
    Geometry g;
    for (int64_t axis = 0, rank = random.Int(0, 4); axis < rank; ++axis) {
      g.parent.push_back(size());
      if (random.OneIn(2)) AddExtremeSlice(g.spec, random);
      if (random.OneIn(3)) g.spec.index_axes.push_back(random.OneIn(8) ? Extreme(random) : axis);
    }
    if (!g.spec.index_axes.empty())
      g.spec.indices_shape = {size(), int64_t(g.spec.index_axes.size())};
    if (random.OneIn(8)) g.spec.index_position = Extreme(random);
    if (random.OneIn(8)) g.spec.region_shape = Shape{Extreme(random), random.Int(-1, 1)};
    g.spec.by_rows = random.OneIn(3);
    current_case = g.Describe();

    Region region;
    Shape shape;
    const Status status = ResolveRegion(g.parent, g.spec, &region, &shape);
    if (!status.ok()) {
      CHECK(status.code == Status::kInvalidArgument && !status.message.empty());
      ++refused;
      continue;
    }
    for (int64_t length : shape) CHECK(length >= 0, ToText(shape));
    CHECK(region.Count() == Product(shape), ToText(shape));
    if (region.Count() == 0 || region.keyed.count == 0) continue;
    __int128 lowest = region.offset, highest = region.offset;
    for (const Axes& axes : {region.outer, region.keyed, region.inner}) {
      for (int a = 0; a < axes.rank; ++a) {
        (axes.stride[a] < 0 ? lowest : highest) += __int128{axes.size[a] - 1} * axes.stride[a];
      }
    }
    CHECK(lowest >= 0 && highest < Product(g.parent));
    ++accepted;
  }
  CHECK(accepted > 10000 && refused > 10000, accepted, " accepted, ", refused, " refused");
}

TEST(region, malformed_arguments_are_named) {
  const auto refuses = [](const char* words, Shape parent, auto edit) {
    RegionSpec spec;
    edit(spec);
    Region region;
    Shape shape;
    const Status status = ResolveRegion(parent, spec, &region, &shape);
    CHECK(status.message.find(words) != std::string::npos, words, " is not in: ", status.message);
  };
  const auto every_other = [](int rank) {
    return [=](RegionSpec& s) { s = {Shape(rank, 0), Shape(rank, 3), Shape(rank, 2)}; };
  };
  refuses("strides[0] = 0", {4}, [](RegionSpec& s) { s = {{0}, {4}, {0}}; });
  refuses("must have one length", {4}, [](RegionSpec& s) { s.begin = {0}; });
  refuses("at most the rank", {4}, every_other(2));
  refuses("separately strided", Shape(kMaxAxes + 1, 3), every_other(kMaxAxes + 1));
  refuses("index_axes = [1,0]", {4, 4}, [](RegionSpec& s) { s.index_axes = {1, 0}; });
  refuses("indices has shape [3]", {4}, [](RegionSpec& s) { s.indices_shape = {3}; });
  refuses("index_position = 2", {4}, [](RegionSpec& s) { s.index_position = 2; });
  refuses("region_shape = [3]", {4}, [](RegionSpec& s) { s.region_shape = Shape{3}; });
  refuses("region_shape = [-2,4]", {4}, [](RegionSpec& s) { s.region_shape = Shape{-2, 4}; });
  refuses("too large", {1LL << 32, 1LL << 32}, [](RegionSpec&) {});
  refuses("too many", {1LL << 40}, [](RegionSpec& s) { s = {{}, {}, {}, {1LL << 30}, {0}}; });
}

}  // namespace
}  // namespace tso::test
