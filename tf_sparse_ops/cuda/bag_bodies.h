// What each GPU thread does to read a table by bags. See bodies.h for the rules that a body keeps.
#pragma once

#include "tf_sparse_ops/core/bags.h"
#include "tf_sparse_ops/cuda/pack.h"

namespace tso::cuda {

// Item: a pack of a bag's sum. Neighbouring threads read neighbouring packs of the same rows.
template <typename Real, int kWidth>
struct SumBag {
  BagJob job;

  TSO_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t packs = job.width / kWidth, bag = item / packs;
    const int64_t column = (item - bag * packs) * kWidth, end = job.bags.Start(bag + 1, job.ids);
    Pack<Real, kWidth> sum = {};
    for (int64_t j = job.bags.Start(bag, job.ids); j < end; ++j) {
      const int64_t row = job.Row(j);
      if (row < 0) continue;
      Pack<Real, kWidth> term = Load<Real, kWidth>(job.table, row * job.width + column);
      if (job.bags.weights.data) term.Scale(job.bags.weights.As<Real>()[j]);
      sum.Add(term);
    }
    Store(job.pooled, bag * job.width + column, sum);
  }
};

// Item: an id.
template <typename T, typename Real>
struct DotBag {
  BagJob job;

  TSO_HOST_DEVICE void operator()(int64_t j) const {
    job.dots.As<Real>()[j] = DotWithBag<T, Real>(job, j, job.bags.Of(j));
  }
};

}  // namespace tso::cuda
