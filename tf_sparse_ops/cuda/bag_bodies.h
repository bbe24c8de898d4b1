// What each GPU thread does to read a table by bags. threads.h has the rules that a body keeps.
#pragma once

#include "tf_sparse_ops/core/bags.h"
#include "tf_sparse_ops/cuda/pack.h"

namespace tso::cuda {

// Sums one pack of one bag. Neighbouring threads read neighbouring packs of the same rows.
template <typename Real, int kWidth, bool kHasScales = false>
TSO_HOST_DEVICE void SumPack(const BagJob& job, int64_t item) {
  const int64_t packs = job.width / kWidth, bag = item / packs;
  const int64_t column = (item - bag * packs) * kWidth, end = job.bags.Start(bag + 1, job.ids);
  Pack<Real, kWidth> sum = {};
  for (int64_t j = job.bags.Start(bag, job.ids); j < end; ++j) {
    const int64_t row = job.Row(j);
    if (row < 0) continue;
    Pack<Real, kWidth> term;
    if constexpr (kHasScales) {
      const auto codes = Pack<int8_t, kWidth>::At(job.table.data, row * job.width + column);
      term = codes.template Convert<Real>();
    } else {
      term = Load<Real, kWidth>(job.table, row * job.width + column);
    }
    term.Scale(job.Weight<Real, kHasScales>(j, row));
    sum.Add(term);
  }
  if (job.factors.data) sum.Scale(job.factors.As<Real>()[bag]);
  Store(job.pooled, bag * job.width + column, sum);
}

// Item: such a pack.
template <typename Real, int kWidth>
struct SumBag {
  BagJob job;

  TSO_HOST_DEVICE void operator()(int64_t item) const { SumPack<Real, kWidth>(job, item); }
};

// Team: an id. Its lanes read neighbouring packs of the row and of the bag's gradient.
template <typename RealType, int kWidth>
struct DotBag {
  using Real = RealType;
  struct Share {
    int64_t position;
  };

  BagJob job;

  TSO_HOST_DEVICE Real Gather(int64_t j, int lane, int lanes, Share& share) const {
    share.position = j;
    const int64_t row = job.Row(j);
    if (row < 0) return 0;
    const int64_t bag = job.bags.Of(j);
    Real sum = 0;
    for (int64_t column = lane * kWidth; column < job.width; column += lanes * kWidth) {
      sum += Load<Real, kWidth>(job.table, row * job.width + column)
                 .Dot(Load<Real, kWidth>(job.pooled, bag * job.width + column));
    }
    return sum;
  }
  TSO_HOST_DEVICE double Lead(const Share& share, Real sum) const {
    return job.dots.As<Real>()[share.position] = sum;
  }
  TSO_HOST_DEVICE void Finish(const Share&, double) const {}
};

}  // namespace tso::cuda
