// The one CPU traversal that every rule runs in.
#include <algorithm>

#include "tf_sparse_ops/cpu/cpu.h"
#include "tf_sparse_ops/cpu/gradient.h"
#include "tf_sparse_ops/cpu/grouping.h"
#include "tf_sparse_ops/cpu/rule_loops.h"
#include "tf_sparse_ops/cpu/staging.h"
#include "tf_sparse_ops/cpu/walk.h"

namespace tso::cpu {
namespace {

constexpr int kArrays = 1 + kMaxSlots;
constexpr int64_t kBlock = 256;      // Elements staged at a time; all blocks fit the first cache.
constexpr int64_t kShortestRun = 8;  // Shorter runs are batched, or they would not fill a vector.

template <typename Real>
class Traversal {
 public:
  Traversal(const UpdateJob& job, const Entries& entries)
      : job_(job),
        region_(job.region),
        entries_(entries),
        info_(InfoOf(job.rule)),
        arrays_(1 + info_.slots),
        stride_(region_.inner.RunStride()),
        loop_(job.rule, job.arguments),
        gradient_(region_, entries, job.grad) {
    for (int a = 0; a < arrays_; ++a) {
      Array& array = array_[a];
      array.buffer = a == 0 ? job.var : job.slots[a - 1];
      array.staging = Staging<Real>::For(array.buffer.dtype);
      array.dense = a > 0 && !job.slots_like_parent;
      array.in_place = array.buffer.dtype == kDTypeOf<Real> && (array.dense || stride_ == 1) &&
                       !job.preview.data;
      all_in_place_ &= array.in_place;
    }
  }

  Status Run(const Threads& threads) {
    if (info_.has_gradient) TSO_RETURN_IF_ERROR(gradient_.SumTiles(threads));
    int64_t grain = Grain(region_);
    if (info_.by_rows) grain = CeilDiv(grain, region_.inner.count) * region_.inner.count;
    const bool batched = !info_.by_rows && region_.inner.RunLength() < kShortestRun;
    threads.For(region_.Count(), grain, [&](int64_t begin, int64_t end) {
      batched ? UpdateInBatches(begin, end) : UpdateInRuns(begin, end);
    });
    return {};
  }

 private:
  struct Array {
    Buffer buffer;
    Staging<Real> staging;
    bool dense, in_place;
  };

  struct alignas(64) Blocks {
    Real array[kArrays][kBlock], grad[kBlock];
  };

  bool Updates(int64_t entry) const {
    return entries_.IsFirst(entry) && entries_.Key(entry) < region_.keyed.count;
  }

  void UpdateInRuns(int64_t begin, int64_t end) const {
    Blocks blocks;
    const int64_t ahead = PrefetchCount(region_.inner);
    ForEachRow(region_, begin, end, [&](const Row& row) {
      if (region_.gathered && row.entry + kPrefetchRows < entries_.count) {
        PrefetchRow(row.outer, row.entry + kPrefetchRows, ahead);
      }
      const int64_t dense = region_.DenseOffset(row.outer, entries_.Position(row.entry));
      if (!Updates(row.entry)) {
        for (int64_t i = row.begin; job_.preview.data && i < row.end; ++i) {
          job_.preview.Set(dense + i, 0);
        }
        return;
      }
      const int64_t parent = region_.ParentOffset(row.outer, entries_.Key(row.entry));
      const double context = info_.by_rows ? BeginRow(row, blocks) : 0;
      ForEachRun(region_.inner, row, [&](int64_t index, int64_t offset, int64_t length) {
        const bool staged =
            !all_in_place_ || job_.grad.dtype != kDTypeOf<Real> || !entries_.IsLast(row.entry);
        const int64_t step = staged ? kBlock : length;
        for (int64_t i = 0; i < length; i += step) {
          const int64_t count = std::min(step, length - i);
          const Real* grad = info_.has_gradient ? gradient_.Read(row.outer, row.entry, index + i,
                                                                 count, blocks.grad)
                                                : nullptr;
          UpdateRun(context, parent + offset + i * stride_, dense + index + i, grad, count, blocks);
        }
      });
    });
  }

  TSO_HOST_DEVICE void PrefetchRow(int64_t outer, int64_t entry, int64_t count) const {
    const int64_t dense = region_.DenseOffset(outer, entries_.Position(entry));
    if (!Updates(entry)) return;
    if (info_.has_gradient) Prefetch(job_.grad, dense, count);
    const int64_t parent = region_.ParentOffset(outer, entries_.Key(entry));
    for (int a = 0; a < arrays_; ++a) {
      Prefetch(array_[a].buffer, array_[a].dense ? dense : parent, count);
    }
    if (info_.by_rows) Prefetch(job_.row_slot, RowSlotOffset(entry), 1);
  }

  int64_t RowSlotOffset(int64_t entry) const {
    return job_.RowSlotOffset(entries_.Key(entry), entries_.Position(entry));
  }

  double BeginRow(const Row& row, Blocks& blocks) const {
    Real squares = 0;
    for (int64_t i = 0; info_.has_gradient && i < row.end; i += kBlock) {
      const int64_t count = std::min(kBlock, row.end - i);
      const Real* grad = gradient_.Read(row.outer, row.entry, i, count, blocks.grad);
      squares += gradient_.staging().sum_squares(grad, count);
    }
    const int64_t at = RowSlotOffset(row.entry);
    double state = job_.row_slot.Get(at);
    const double context = loop_.BeginRow(state, squares / static_cast<Real>(row.end));
    if (!job_.preview.data) job_.row_slot.Set(at, state);
    return context;
  }

  TSO_HOST_DEVICE void UpdateRun(double context, int64_t parent, int64_t dense, const Real* grad,
                                 int64_t count, Blocks& blocks) const {
    Real* values[kArrays] = {};
    for (int a = 0; a < arrays_; ++a) {
      const Array& array = array_[a];
      const int64_t at = array.dense ? dense : parent;
      values[a] = array.in_place ? array.buffer.template As<Real>() + at : blocks.array[a];
      if (!array.in_place) {
        array.staging.load(array.buffer.data, at, array.dense ? 1 : stride_, values[a], count);
      }
    }
    loop_.Run(context, values, grad, count);
    if (all_in_place_) return;
    if (job_.preview.data) {
      return array_[0].staging.store(job_.preview.data, dense, 1, values[0], count);
    }
    for (int a = 0; a < arrays_; ++a) {
      const Array& array = array_[a];
      if (array.in_place) continue;
      array.staging.store(array.buffer.data, array.dense ? dense : parent,
                          array.dense ? 1 : stride_, values[a], count);
    }
  }

  // Elements from many short runs, with their places.
  struct Batch {
    int64_t parent[kBlock], dense[kBlock];
    struct Repeated {
      int64_t outer, entry, index, place, count;
    } repeated[kBlock];
  };

  void UpdateInBatches(int64_t begin, int64_t end) const {
    Batch batch;
    int64_t size = 0, repeats = 0;
    ForEachRow(region_, begin, end, [&](const Row& row) {
      if (!Updates(row.entry)) return;
      const int64_t parent = region_.ParentOffset(row.outer, entries_.Key(row.entry));
      const int64_t dense = region_.DenseOffset(row.outer, entries_.Position(row.entry));
      ForEachRun(region_.inner, row, [&](int64_t index, int64_t offset, int64_t length) {
        if (size + length > kBlock) {
          UpdateBatch(batch, size, repeats);
          size = repeats = 0;
        }
        if (!entries_.IsLast(row.entry)) {
          batch.repeated[repeats++] = {row.outer, row.entry, index, size, length};
        }
        for (int64_t i = 0; i < length && i < kShortestRun; ++i, ++size) {
          batch.parent[size] = parent + offset + i * stride_;
          batch.dense[size] = dense + index + i;
        }
      });
    });
    if (size > 0) UpdateBatch(batch, size, repeats);
  }

  void UpdateBatch(const Batch& batch, int64_t size, int64_t repeats) const {
    Blocks blocks;
    gradient_.staging().gather(job_.grad.data, batch.dense, blocks.grad, size);
    for (int64_t r = 0; r < repeats; ++r) {
      const auto& run = batch.repeated[r];
      gradient_.Sum(run.outer, run.entry, run.index, run.count, blocks.grad + run.place);
    }
    Real* values[kArrays] = {};
    for (int a = 0; a < arrays_; ++a) {
      const Array& array = array_[a];
      values[a] = blocks.array[a];
      array.staging.gather(array.buffer.data, array.dense ? batch.dense : batch.parent, values[a],
                           size);
    }
    loop_.Run(0, values, blocks.grad, size);
    for (int a = 0; a < arrays_; ++a) {
      const Array& array = array_[a];
      array.staging.scatter(array.buffer.data, array.dense ? batch.dense : batch.parent, values[a],
                            size);
    }
  }

  const UpdateJob& job_;
  const Region& region_;
  const Entries entries_;
  const RuleInfo& info_;
  const int arrays_;
  const int64_t stride_;
  const RuleLoop<Real> loop_;
  SummedGradient<Real> gradient_;
  Array array_[kArrays];
  bool all_in_place_ = true;
};

}  // namespace

Status Update(const UpdateJob& job, const Threads& threads) {
  Grouping grouping;
  TSO_RETURN_IF_ERROR(
      grouping.Build(job.region, job.indices, job.skip_bad_ids, /*sort=*/!job.preview.data));
  if (job.region.Count() == 0) return {};
  if (!job.slots_like_parent && InfoOf(job.rule).Variables() > 1) {
    TSO_RETURN_IF_ERROR(grouping.CheckDistinct(job.region, job.indices));
  }
  return job.var.dtype == DType::kDouble ? Traversal<double>(job, grouping.entries()).Run(threads)
                                         : Traversal<float>(job, grouping.entries()).Run(threads);
}

}  // namespace tso::cpu
