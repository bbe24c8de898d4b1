// Which bodies a job launches, in what order, and with which pack width.
//
// `Device` is a real GPU (cuda.cu) or a simulated grid (the tests). It provides
//   Status Allocate(int64_t count, T** memory);
//   Status Launch(const Body& body, int64_t items);
//   Status Sort(const uint64_t* from, uint64_t* to, int64_t count, int low_bit, int high_bit);
// where the sort is stable.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cuda/bag_bodies.h"
#include "tf_sparse_ops/cuda/bodies.h"

namespace tso::cuda {

template <typename Device>
Status Group(const Region& region, const Buffer& indices, bool sort, Device& device,
             Entries* entries, const Bags& bags = {}) {
  entries->count = region.ids;
  if (!region.gathered) return {};
  entries->position_bits = BitsFor(region.ids - 1);
  uint64_t *words, *sorted;
  TSO_RETURN_IF_ERROR(device.Allocate(region.ids, &words));
  int32_t* bag_of = nullptr;
  if (bags.splits.data) TSO_RETURN_IF_ERROR(device.Allocate(region.ids, &bag_of));
  TSO_RETURN_IF_ERROR(
      device.Launch(PackEntry{region, indices, *entries, words, bags, bag_of}, region.ids));
  entries->bag_of = bag_of;
  entries->words = words;
  if (!sort || region.ids == 1) return {};
  TSO_RETURN_IF_ERROR(device.Allocate(region.ids, &sorted));
  entries->words = sorted;
  entries->may_repeat = true;  // Finding out would need a round trip to the host.
  return device.Sort(words, sorted, region.ids, entries->position_bits,
                     entries->position_bits + Max(1, BitsFor(region.keyed.count)));
}

// Whether every run starts on a pack's boundary in every array.
inline bool CanPack(const Region& region, int width, std::initializer_list<Buffer> arrays) {
  const Axes& inner = region.inner;
  const bool single_run = inner.RunLength() == region.Count();
  bool fits = inner.RunStride() == 1 && region.offset % width == 0 &&
              (single_run || inner.RunLength() % width == 0);
  for (const Axes* axes : {&region.outer, &region.keyed, &inner}) {
    for (int a = 0; a < axes->rank - (axes == &inner); ++a) fits &= axes->stride[a] % width == 0;
  }
  for (const Buffer& array : arrays) {
    fits &= reinterpret_cast<uintptr_t>(array.data) % kAccessBytes == 0;
  }
  return fits;
}

// Calls launch(width, tiling) for the whole packs, if `packed`, and then for what is left singly.
template <int kWidth, typename Launch>
Status Cover(const Region& region, int64_t entries, bool packed, Launch launch) {
  const int64_t packs = packed ? region.inner.count / kWidth : 0;
  const int64_t left = region.inner.count - packs * kWidth;
  if (packs > 0) {
    TSO_RETURN_IF_ERROR(
        launch(std::integral_constant<int, kWidth>(), Tiling{entries, packs, 0, kWidth}));
  }
  if (left == 0) return {};
  return launch(std::integral_constant<int, 1>(), Tiling{entries, left, packs * kWidth, 1});
}

inline int64_t Items(const Region& region, const Tiling& tiling) {
  return region.outer.count * tiling.entries * tiling.packs;
}

template <typename Word, typename Device>
Status CopyWords(const CopyJob& job, Device& device) {
  constexpr int kWidth = kAccessBytes / sizeof(Word);
  Entries entries;
  TSO_RETURN_IF_ERROR(Group(job.region, job.indices, job.to_parent, device, &entries));
  const bool packed = CanPack(job.region, kWidth, {job.parent, job.dense});
  return Cover<kWidth>(job.region, entries.count, packed, [&](auto width, const Tiling& tiling) {
    return device.Launch(CopyPack<Word, decltype(width)::value>{job, entries, tiling},
                         Items(job.region, tiling));
  });
}

template <typename Device>
Status RunCopy(const CopyJob& job, Device& device) {
  if (job.region.Count() == 0) return {};
  return VisitWord(job.parent.dtype,
                   [&](auto word) { return CopyWords<decltype(word)>(job, device); });
}

// Cover, with packs of 16 bytes of the variable, which is the job's narrowest array.
template <typename Real, typename Launch>
Status CoverUpdate(const UpdateJob& job, int64_t entries, Launch launch) {
  const bool packed =
      CanPack(job.region, kAccessBytes / SizeOf(job.var.dtype),
              {job.var, job.slots[0], job.slots[1], job.slots[2], job.grad, job.preview});
  if constexpr (std::is_same_v<Real, float>) {
    if (SizeOf(job.var.dtype) == 2) return Cover<8>(job.region, entries, packed, launch);
  }
  return Cover<kAccessBytes / sizeof(Real)>(job.region, entries, packed, launch);
}

template <typename Real, typename Device>
Status SumTiles(const UpdateJob& job, Device& device, SummedGradient<Real>* gradient) {
  const Entries& entries = gradient->entries;
  if (!gradient->sums_repeats || !entries.may_repeat || entries.Tiles(1) == 0) return {};
  TSO_RETURN_IF_ERROR(device.Allocate(entries.TileSumCount(job.region), &gradient->sums));
  for (int level = 1; level <= kTileLevels && entries.Tiles(level) > 0; ++level) {
    const auto launch = [&](auto width, const Tiling& tiling) {
      using Body = SumTile<Real, decltype(width)::value>;
      return device.Launch(Body{job.region, *gradient, tiling, level}, Items(job.region, tiling));
    };
    TSO_RETURN_IF_ERROR(CoverUpdate<Real>(job, entries.Tiles(level), launch));
  }
  return {};
}

template <typename Bound, typename Real, typename Device>
Status BeginRows(const UpdateJob& job, const SummedGradient<Real>& gradient, const Bound* bound,
                 Device& device, double** contexts) {
  const int64_t rows = job.region.ids;
  int64_t lanes = 0;
  Real* squares = nullptr;
  if constexpr (Bound::kNeedsSquares) {
    // Eight floats fill a memory sector; long rows get more lanes.
    const int64_t width = job.region.inner.count;
    lanes = Min(width, Max<int64_t>(8, Min<int64_t>(1024, width / 128 * 8)));
    TSO_RETURN_IF_ERROR(device.Allocate(rows * lanes, &squares));
    TSO_RETURN_IF_ERROR(
        device.Launch(SumSquares<Real>{job.region, gradient, lanes, squares}, rows * lanes));
  }
  TSO_RETURN_IF_ERROR(device.Allocate(rows, contexts));
  return device.Launch(BeginRow<Bound>{job, gradient.entries, bound, lanes, squares, *contexts},
                       rows);
}

// Every allocation comes before the first launch that writes to a variable.
template <typename Bound, typename Real, typename Device>
Status RunRule(const UpdateJob& job, const SummedGradient<Real>& gradient, Device& device) {
  Bound* bound;
  double* contexts = nullptr;
  TSO_RETURN_IF_ERROR(device.Allocate(1, &bound));
  TSO_RETURN_IF_ERROR(device.Launch(BindRule<Bound>{job.arguments, bound}, 1));
  if constexpr (Bound::kByRows) {
    TSO_RETURN_IF_ERROR(BeginRows(job, gradient, bound, device, &contexts));
  }
  return CoverUpdate<Real>(job, job.region.ids, [&](auto width, const Tiling& tiling) {
    using Body = UpdatePack<Bound, decltype(width)::value>;
    return device.Launch(Body{job, gradient, bound, contexts, tiling}, Items(job.region, tiling));
  });
}

template <typename Real, typename Device>
Status RunUpdateAs(const UpdateJob& job, Device& device) {
  SummedGradient<Real> gradient;
  gradient.grad = job.grad;
  gradient.weights = job.bags.weights.As<Real>();
  gradient.sums_repeats = InfoOf(job.rule).sums_repeats;
  TSO_RETURN_IF_ERROR(
      Group(job.region, job.indices, !job.preview.data, device, &gradient.entries, job.bags));
  if (InfoOf(job.rule).has_gradient) TSO_RETURN_IF_ERROR(SumTiles(job, device, &gradient));
  return VisitRule<Real>(job.rule, [&](auto tag) {
    return RunRule<typename decltype(tag)::Type>(job, gradient, device);
  });
}

template <typename Device>
Status RunUpdate(const UpdateJob& job, Device& device) {
  if (job.region.Count() == 0) return {};
  return job.var.dtype == DType::kDouble ? RunUpdateAs<double>(job, device)
                                         : RunUpdateAs<float>(job, device);
}

template <typename T, typename Real, typename Device>
Status PoolAs(const BagJob& job, Device& device) {
  if (job.dots.data) return device.Launch(DotBag<T, Real>{job}, job.ids);
  constexpr int kWidth = kAccessBytes / sizeof(T);
  const int64_t elements = job.bags.count * job.width;
  if (elements == 0) return {};
  const auto is_aligned = [](const Buffer& array) {
    return reinterpret_cast<uintptr_t>(array.data) % kAccessBytes == 0;
  };
  if (job.width % kWidth == 0 && is_aligned(job.table) && is_aligned(job.pooled)) {
    return device.Launch(SumBag<Real, kWidth>{job}, elements / kWidth);
  }
  return device.Launch(SumBag<Real, 1>{job}, elements);
}

template <typename Device>
Status RunPool(const BagJob& job, Device& device) {
  if (job.table.dtype == DType::kHalf) return PoolAs<Half, float>(job, device);
  if (job.table.dtype == DType::kBfloat16) return PoolAs<Bfloat16, float>(job, device);
  if (job.table.dtype == DType::kFloat) return PoolAs<float, float>(job, device);
  return PoolAs<double, double>(job, device);
}

}  // namespace tso::cuda
