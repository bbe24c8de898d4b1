// Which bodies a copy or a sum of bags launches. updates.h and lookups.h do the same for theirs.
//
// `Device` is a real GPU (cuda.cu) or a simulated grid (the tests). It provides
//   Status Allocate(int64_t count, T** memory);
//   Status Launch(const Body& body, int64_t items);
//   Status LaunchTeams(const Body& body, int64_t teams, int lanes);
//   Status Sort(const uint64_t* from, uint64_t* to, int64_t count, int low_bit, int high_bit);
//   bool TakesLongArguments();
// where the sort is stable, and long arguments have up to Device::kLongArguments bytes.
#pragma once

#include <initializer_list>
#include <vector>

#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cuda/bag_bodies.h"
#include "tf_sparse_ops/cuda/copy_bodies.h"
#include "tf_sparse_ops/cuda/threads.h"

namespace tso::cuda {

inline bool AreAligned(std::initializer_list<Buffer> arrays) {
  bool aligned = true;
  for (const Buffer& array : arrays) {
    aligned &= reinterpret_cast<uintptr_t>(array.data) % kAccessBytes == 0;
  }
  return aligned;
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
  return fits && AreAligned(arrays);
}

template <typename Device>
Status Group(const CopyJob& job, Device& device, Entries* entries) {
  const Region& region = job.region;
  entries->count = region.ids;
  if (!region.gathered) return {};
  entries->position_bits = BitsFor(region.ids - 1);
  uint64_t *words, *sorted;
  TSO_RETURN_IF_ERROR(device.Allocate(region.ids, &words));
  TSO_RETURN_IF_ERROR(device.Launch(PackEntry{region, job.indices, *entries, words}, region.ids));
  entries->words = words;
  if (!job.to_parent || region.ids == 1) return {};
  TSO_RETURN_IF_ERROR(device.Allocate(region.ids, &sorted));
  entries->words = sorted;
  entries->may_repeat = true;  // Finding out would need a round trip to the host.
  return device.Sort(words, sorted, region.ids, entries->position_bits,
                     entries->position_bits + Max(1, BitsFor(region.keyed.count)));
}

// Copies whole packs, and then what is left singly.
template <typename Word, typename Device>
Status CopyWords(const CopyJob& job, Device& device) {
  constexpr int kWidth = kAccessBytes / sizeof(Word);
  const Region& region = job.region;
  Entries entries;
  TSO_RETURN_IF_ERROR(Group(job, device, &entries));
  const bool packed = CanPack(region, kWidth, {job.parent, job.dense});
  const int64_t packs = packed ? region.inner.count / kWidth : 0;
  const int64_t left = region.inner.count - packs * kWidth, rows = region.outer.count * region.ids;
  if (packs > 0) {
    const CopyPack<Word, kWidth> body{job, entries, {region.ids, packs, 0, kWidth}};
    TSO_RETURN_IF_ERROR(device.Launch(body, rows * packs));
  }
  if (left == 0) return {};
  const CopyPack<Word, 1> body{job, entries, {region.ids, left, packs * kWidth, 1}};
  return device.Launch(body, rows * left);
}

template <typename Device>
Status RunCopy(const CopyJob& job, Device& device) {
  if (job.region.Count() == 0) return {};
  return VisitWord(job.parent.dtype,
                   [&](auto word) { return CopyWords<decltype(word)>(job, device); });
}

template <typename Real, int kWidth, typename Device>
Status PoolInPacks(const BagJob& job, Device& device) {
  const int64_t packs = job.width / kWidth;
  if (job.dots.data) return device.LaunchTeams(DotBag<Real, kWidth>{job}, job.ids, LanesFor(packs));
  if (job.bags.count * packs == 0) return {};
  return device.Launch(SumBag<Real, kWidth>{job}, job.bags.count * packs);
}

// How many elements of a row one thread takes.
inline int PackWidth(const BagJob& job) {
  const int width = Min<int>(8, kAccessBytes / SizeOf(job.table.dtype));
  return job.width % width == 0 && AreAligned({job.table, job.pooled}) ? width : 1;
}

template <typename Device>
Status RunPool(const BagJob& job, Device& device) {
  const int width = PackWidth(job);
  if (job.table.dtype == DType::kDouble) {
    return width == 1 ? PoolInPacks<double, 1>(job, device) : PoolInPacks<double, 2>(job, device);
  }
  if (width == 1) return PoolInPacks<float, 1>(job, device);
  return width == 4 ? PoolInPacks<float, 4>(job, device) : PoolInPacks<float, 8>(job, device);
}

}  // namespace tso::cuda
