// Sums the rows of each bag, or takes their dot products with the bag's gradient.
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
  const Real* const weights = job.bags.weights.As<Real>();
  Real sum[kColumns] = {};
  const int64_t end = job.bags.Start(bag + 1, job.ids);
  for (int64_t j = job.bags.Start(bag, job.ids); j < end; ++j) {
    if (j + kIdsAhead < job.ids) {
      const uint64_t later = job.indices.GetInteger(j + kIdsAhead);
      PrefetchBytes(job.table.data, (later * job.width + column) * sizeof(T), count * sizeof(T));
    }
    const int64_t row = job.Row(j);
    if (row < 0) continue;
    const T* const values = table + row * job.width;
    const Real weight = weights ? weights[j] : 1;
    for (int64_t i = 0; i < count; ++i) sum[i] += weight * Real(values[i]);
  }
  Pooled* const pooled = job.pooled.As<Pooled>() + bag * job.width + column;
  for (int64_t i = 0; i < count; ++i) pooled[i] = Pooled(sum[i]);
}

template <typename T, typename Pooled, typename Real>
TSO_HOST_DEVICE void Sum(const BagJob& given, int64_t begin, int64_t end) {
  const BagJob job = given;
  for (int64_t bag = begin; bag < end; ++bag) {
    int64_t column = 0;
    for (; column + kColumns <= job.width; column += kColumns) {
      SumColumns<T, Pooled, Real>(job, bag, column, std::integral_constant<int64_t, kColumns>());
    }
    if (column < job.width) SumColumns<T, Pooled, Real>(job, bag, column, job.width - column);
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
void Run(const BagJob& job, const Threads& threads) {
  const auto work = job.pooled.dtype == job.table.dtype ? PickWork<T, T, Real>(job)
                                                        : PickWork<T, Real, Real>(job);
  const int64_t items = job.dots.data ? job.ids : job.bags.count;
  const double elements =
      static_cast<double>(job.ids + job.bags.count) * Max<int64_t>(job.width, 16);
  const int64_t grain = Max(1.0, items * Min(1.0, 131072 / elements));
  threads.For(items, grain, [&](int64_t begin, int64_t end) { work(job, begin, end); });
}

}  // namespace

Status Pool(const BagJob& job, const Threads& threads) {
  TSO_RETURN_IF_ERROR(CheckSplits(job.bags, job.ids, job.skip_bad_ids));
  if (!job.skip_bad_ids) TSO_RETURN_IF_ERROR(CheckIds(ListOfIds(job.ids, job.rows), job.indices));
  if (job.bags.count == 0) return {};
  if (job.table.dtype == DType::kHalf) Run<Half, float>(job, threads);
  if (job.table.dtype == DType::kBfloat16) Run<Bfloat16, float>(job, threads);
  if (job.table.dtype == DType::kFloat) Run<float, float>(job, threads);
  if (job.table.dtype == DType::kDouble) Run<double, double>(job, threads);
  return {};
}

}  // namespace tso::cpu
