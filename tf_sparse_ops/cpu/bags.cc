// Sums the rows of each bag, or takes their dot products with the bag's gradient.
#include "tf_sparse_ops/cpu/bags.h"

#include <algorithm>

#include "tf_sparse_ops/cpu/cpu.h"
#include "tf_sparse_ops/cpu/grouping.h"
#include "tf_sparse_ops/cpu/isa.h"
#include "tf_sparse_ops/cpu/walk.h"

namespace tso::cpu {
namespace {

constexpr int64_t kColumns = 64;  // Summed at a time. As floats they fit eight AVX2 registers.
constexpr int64_t kIdsAhead = 16;

// `T` is the type of the table, and `Pooled` that of the array with a row for each bag. `count` is
// an integer, or a type that stands for a constant.
template <typename T, typename Pooled, typename Real, typename Count>
TSO_HOST_DEVICE void SumColumns(const BagJob& job, int64_t bag, int64_t column, Count count) {
  const T* const table = job.table.As<T>() + column;
  constexpr bool kHasScales = std::is_same_v<T, int8_t>;
  Real sum[kColumns] = {};
  const int64_t end = job.bags.Start(bag + 1, job.ids);
  for (int64_t j = job.bags.Start(bag, job.ids); j < end; ++j) {
    if (j + kIdsAhead < job.ids) {
      const uint64_t later = job.indices.GetInteger(j + kIdsAhead);
      PrefetchBytes(job.table.data, (later * job.width + column) * sizeof(T), count * sizeof(T));
      if (kHasScales) PrefetchElement(job.scales, static_cast<int32_t>(later));
    }
    const int64_t row = job.Row(j);
    if (row < 0) continue;
    const T* const values = table + row * job.width;
    const Real weight = job.Weight<Real, kHasScales>(j, row);
    for (int64_t i = 0; i < count; ++i) sum[i] += weight * Real(values[i]);
  }
  Pooled* const pooled = job.pooled.As<Pooled>() + bag * job.width + column;
  const Real factor = job.factors.data ? job.factors.As<Real>()[bag] : 1;
  for (int64_t i = 0; i < count; ++i) pooled[i] = Pooled(sum[i] * factor);
}

template <typename T, typename Pooled, typename Real>
TSO_HOST_DEVICE void Sum(const BagJob& given, int64_t begin, int64_t end) {
  const BagJob job = given;
  for (int64_t bag = begin; bag < end; ++bag) {
    int64_t column = 0;
    for (; column + kColumns <= job.width; column += kColumns) {
      SumColumns<T, Pooled, Real>(job, bag, column, std::integral_constant<int64_t, kColumns>());
    }
    if (job.width - column == 32) {
      SumColumns<T, Pooled, Real>(job, bag, column, std::integral_constant<int64_t, 32>());
    } else if (job.width - column == 16) {
      SumColumns<T, Pooled, Real>(job, bag, column, std::integral_constant<int64_t, 16>());
    } else if (column < job.width) {
      SumColumns<T, Pooled, Real>(job, bag, column, job.width - column);
    }
  }
}

// The dot product for the id at `position`. A fixed number of lanes fixes the order of the sum.
template <typename T, typename Pooled, typename Real>
TSO_HOST_DEVICE Real DotWithBag(const BagJob& job, int64_t position, int64_t bag) {
  constexpr int kLanes = 8;
  const int64_t row = job.Row(position);
  if (row < 0) return 0;
  const T* const a = job.table.As<T>() + row * job.width;
  const Pooled* const b = job.pooled.As<Pooled>() + bag * job.width;
  Real lanes[kLanes] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kLanes <= job.width; i += kLanes) {
    TSO_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += Real(a[i + lane]) * Real(b[i + lane]);
  }
  TSO_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
  for (; i < job.width; ++i) sum += Real(a[i]) * Real(b[i]);
  return sum;
}

template <typename T, typename Pooled, typename Real>
TSO_HOST_DEVICE void Dot(const BagJob& job, int64_t begin, int64_t end) {
  for (int64_t j = begin, bag = job.bags.Of(begin); j < end; ++j) {
    while (bag + 1 < job.bags.count && job.bags.splits.GetInteger(bag + 1) <= j) ++bag;
    if (j + kIdsAhead < end) {
      const uint64_t later = job.indices.GetInteger(j + kIdsAhead);
      PrefetchBytes(job.table.data, later * job.width * sizeof(T), job.width * sizeof(T));
    }
    job.dots.As<Real>()[j] = DotWithBag<T, Pooled, Real>(job, j, bag);
  }
}

template <typename T, typename Pooled, typename Real>
auto PickWork(const BagJob& job) {
  return job.dots.data ? PerIsa<Dot<T, Pooled, Real>>::Pick()
                       : PerIsa<Sum<T, Pooled, Real>>::Pick();
}

template <typename T, typename Real>
BagLoop PickLoop(const BagJob& job) {
  return job.pooled.dtype == job.table.dtype ? PickWork<T, T, Real>(job)
                                             : PickWork<T, Real, Real>(job);
}

int64_t Items(const BagJob& job) { return job.dots.data ? job.ids : job.bags.count; }

}  // namespace

BagLoop LoopFor(const BagJob& job) {
  if (job.table.dtype == DType::kInt8) return PerIsa<Sum<int8_t, float, float>>::Pick();
  if (job.table.dtype == DType::kHalf) return PickLoop<Half, float>(job);
  if (job.table.dtype == DType::kBfloat16) return PickLoop<Bfloat16, float>(job);
  if (job.table.dtype == DType::kFloat) return PickLoop<float, float>(job);
  return PickLoop<double, double>(job);
}

int64_t GrainOf(const BagJob& job) {
  const double elements = (job.ids + job.bags.count + 1.0) * Max<int64_t>(job.width, 16);
  return Max(1.0, Items(job) * Min(1.0, 131072 / elements));
}

Status Pool(const BagJob& job, const Threads& threads) {
  TSO_RETURN_IF_ERROR(CheckSplits(job.bags, job.ids, job.skip_bad_ids));
  if (!job.skip_bad_ids) TSO_RETURN_IF_ERROR(CheckIds(ListOfIds(job.ids, job.rows), job.indices));
  if (job.bags.count == 0) return {};
  const BagLoop loop = LoopFor(job);
  threads.For(Items(job), GrainOf(job), [&](int64_t begin, int64_t end) { loop(job, begin, end); });
  return {};
}

}  // namespace tso::cpu
