#include "tf_sparse_ops/cpu/traversal.h"

#include <algorithm>
#include <utility>

#include "tf_sparse_ops/cpu/gradient.h"
#include "tf_sparse_ops/cpu/rule_loops.h"
#include "tf_sparse_ops/cpu/staging.h"
#include "tf_sparse_ops/cpu/walk.h"

namespace tso::cpu {
namespace {

constexpr int kArrays = 1 + kMaxSlots;
constexpr int64_t kBlock = 256;  // Elements staged at a time; all blocks fit the first cache.
constexpr int64_t kBand = 16;
constexpr int kListedRuns = 128;
constexpr int64_t kListedSums = 8 * kBlock;
constexpr int64_t kShortestRun = 8;  // Shorter runs are batched, or they would not fill a vector.

template <typename Real>
class TraversalIn final : public Traversal {
 public:
  TraversalIn(const UpdateJob& job, const Entries& entries)
      : job_(job),
        region_(job.region),
        entries_(entries),
        info_(InfoOf(job.rule)),
        arrays_(1 + info_.slots),
        stride_(region_.inner.RunStride()),
        loop_(job.rule, job.arguments),
        gradient_(job, entries),
        rounds_(job.rounding.AppliesTo(job.var.dtype)),
        rounding_key_(rounds_ ? job.rounding.Key() : 0),
        in_batches_(!info_.by_rows && region_.inner.RunLength() < kShortestRun),
        bands_(region_) {
    bands_.outer.count = CeilDiv(region_.outer.count, kBand);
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

  Status Prepare(const Threads& threads) override {
    return info_.has_gradient ? gradient_.SumTiles(threads) : Status{};
  }

  int64_t Items() const override { return (in_batches_ ? bands_ : region_).Count(); }

  int64_t ItemsPerPiece() const override {
    const int64_t grain = Grain(region_), width = region_.inner.count;
    // Smaller pieces of a batch would have threads share the cache lines of dense arrays.
    if (in_batches_) return grain / std::min<int64_t>(region_.outer.count, 4);
    return info_.by_rows ? CeilDiv(grain, width) * width : grain;
  }

  void Update(int64_t begin, int64_t end) const override {
    if (in_batches_) return UpdateInBatches(begin, end);
    all_in_place_ ? UpdateInPlace(begin, end) : UpdateStaged(begin, end);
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

  // Lists runs in the variables' own memory, so that one tight loop can prefetch and update them.
  void UpdateInPlace(int64_t begin, int64_t end) const {
    cpu::Run<Real> runs[kListedRuns];
    alignas(64) Real sums[kListedSums], block[kBlock];
    int listed = 0;
    int64_t summed = 0;
    const int64_t ahead = PrefetchCount(region_.inner);
    ForEachRow(region_, begin, end, [&](const Row& row) {
      if (info_.by_rows && row.entry + kPrefetchRows < entries_.count) {
        PrefetchRowState(row.outer, row.entry + kPrefetchRows, ahead);
      }
      if (!Updates(row.entry)) return;
      const int64_t parent = region_.ParentOffset(row.outer, entries_.Key(row.entry));
      const int64_t dense = job_.SlotOffset(row.outer, entries_.Position(row.entry));
      const int64_t grad = entries_.TermOffset(region_, row.outer, row.entry, 0);
      const double context = info_.by_rows ? BeginRow(row, block) : 0;
      const bool staged = info_.has_gradient && !gradient_.IsInPlace(row.entry);
      ForEachRun(region_.inner, row, [&](int64_t index, int64_t offset, int64_t length) {
        const int64_t step = staged ? kBlock : length;
        for (int64_t i = 0; i < length; i += step) {
          if (listed == kListedRuns || summed + kBlock > kListedSums) {
            loop_.Update(runs, listed);
            listed = summed = 0;
          }
          cpu::Run<Real>& run = runs[listed++];
          run = {{}, nullptr, std::min(step, length - i), context};
          for (int a = 0; a < arrays_; ++a) {
            run.arrays[a] = array_[a].buffer.template As<Real>() + i +
                            (array_[a].dense ? dense + index : parent + offset);
          }
          if (staged) {
            gradient_.Sum(row.outer, row.entry, index + i, run.count, sums + summed);
            run.grad = sums + std::exchange(summed, summed + run.count);
          } else if (info_.has_gradient) {
            run.grad = job_.grad.As<Real>() + grad + index + i;
          }
        }
      });
    });
    if (listed > 0) loop_.Update(runs, listed);
  }

  // For arrays that are strided or of another dtype, and for previews.
  void UpdateStaged(int64_t begin, int64_t end) const {
    Blocks blocks;
    const int64_t ahead = PrefetchCount(region_.inner);
    ForEachRow(region_, begin, end, [&](const Row& row) {
      if (region_.gathered && row.entry + kPrefetchRows < entries_.count) {
        PrefetchRow(row.outer, row.entry + kPrefetchRows, ahead);
      }
      const int64_t dense = job_.SlotOffset(row.outer, entries_.Position(row.entry));
      if (!Updates(row.entry)) {
        for (int64_t i = row.begin; job_.preview.data && i < row.end; ++i) {
          job_.preview.Set(dense + i, 0);
        }
        return;
      }
      const int64_t parent = region_.ParentOffset(row.outer, entries_.Key(row.entry));
      const double context = info_.by_rows ? BeginRow(row, blocks.grad) : 0;
      ForEachRun(region_.inner, row, [&](int64_t index, int64_t offset, int64_t length) {
        for (int64_t i = 0; i < length; i += kBlock) {
          const int64_t count = std::min(kBlock, length - i);
          const Real* grad = info_.has_gradient ? gradient_.Read(row.outer, row.entry, index + i,
                                                                 count, blocks.grad)
                                                : nullptr;
          UpdateRun(context, parent + offset + i * stride_, dense + index + i, grad, count, blocks);
        }
      });
    });
  }

  // What BeginRow reads.
  TSO_HOST_DEVICE void PrefetchRowState(int64_t outer, int64_t entry, int64_t count) const {
    if (!Updates(entry)) return;
    if (info_.has_gradient)
      Prefetch(job_.grad, entries_.TermOffset(region_, outer, entry, 0), count);
    if (info_.by_rows) Prefetch(job_.row_slot, RowSlotOffset(entry), 1);
  }

  TSO_HOST_DEVICE void PrefetchRow(int64_t outer, int64_t entry, int64_t count) const {
    if (!Updates(entry)) return;
    PrefetchRowState(outer, entry, count);
    const int64_t dense = job_.SlotOffset(outer, entries_.Position(entry));
    const int64_t parent = region_.ParentOffset(outer, entries_.Key(entry));
    for (int a = 0; a < arrays_; ++a) {
      Prefetch(array_[a].buffer, array_[a].dense ? dense : parent, count);
    }
  }

  int64_t RowSlotOffset(int64_t entry) const {
    return job_.RowSlotOffset(entries_.Key(entry), entries_.Position(entry));
  }

  double BeginRow(const Row& row, Real* block) const {
    Real squares = 0;
    for (int64_t i = 0; info_.row_state == RowState::kSquares && i < row.end; i += kBlock) {
      const int64_t count = std::min(kBlock, row.end - i);
      const Real* grad = gradient_.Read(row.outer, row.entry, i, count, block);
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
    cpu::Run<Real> run{{}, grad, count, context};
    Real** const values = run.arrays;
    for (int a = 0; a < arrays_; ++a) {
      const Array& array = array_[a];
      const int64_t at = array.dense ? dense : parent;
      values[a] = array.in_place ? array.buffer.template As<Real>() + at : blocks.array[a];
      if (!array.in_place) {
        array.staging.load(array.buffer.data, at, array.dense ? 1 : stride_, values[a], count);
      }
    }
    loop_.Update(&run, 1);
    if (job_.preview.data) {
      return array_[0].staging.store(job_.preview.data, dense, 1, values[0], count);
    }
    for (int64_t i = 0; rounds_ && i < count; ++i) Round(values[0][i], parent + i * stride_);
    for (int a = 0; a < arrays_; ++a) {
      const Array& array = array_[a];
      if (array.in_place) continue;
      array.staging.store(array.buffer.data, array.dense ? dense : parent,
                          array.dense ? 1 : stride_, values[a], count);
    }
  }

  TSO_HOST_DEVICE void Round(Real& value, int64_t offset) const {
    value = RoundAtRandom(job_.var.dtype, value, rounding_key_, offset);
  }

  // Elements from many short runs, with their places at the first outer index.
  struct Batch {
    int64_t size = 0, repeats = 0;
    int64_t parent[kBlock], dense[kBlock], grad[kBlock];
    struct Repeated {
      int64_t entry, index, place, count;
    } repeated[kBlock];
  };

  // Finding places costs more than updating them, so a band of outer indices shares one batch.
  void UpdateInBatches(int64_t begin, int64_t end) const {
    Batch batch;
    int64_t band = 0;
    ForEachRow(bands_, begin, end, [&](const Row& row) {
      if (!Updates(row.entry)) return;
      if (row.outer != band) UpdateBand(std::exchange(band, row.outer), batch);
      const int64_t parent = region_.ParentOffset(0, entries_.Key(row.entry));
      const int64_t dense = job_.SlotOffset(0, entries_.Position(row.entry));
      const int64_t grad = entries_.TermOffset(region_, 0, row.entry, 0);
      ForEachRun(region_.inner, row, [&](int64_t index, int64_t offset, int64_t length) {
        if (batch.size + length > kBlock) UpdateBand(band, batch);
        const int64_t size = batch.size;
        if (!entries_.IsLast(row.entry) || IsAltered(job_)) {
          batch.repeated[batch.repeats++] = {row.entry, index, size, length};
        }
        for (int64_t i = 0; i < length && i < kShortestRun; ++i) {
          batch.parent[size + i] = parent + offset + i * stride_;
          batch.dense[size + i] = dense + index + i;
          batch.grad[size + i] = grad + index + i;
        }
        batch.size = size + length;
      });
    });
    UpdateBand(band, batch);
  }

  // Empties the batch.
  void UpdateBand(int64_t band, Batch& batch) const {
    const int64_t end = std::min(region_.outer.count, (band + 1) * kBand);
    for (int64_t outer = band * kBand; batch.size > 0 && outer < end; ++outer) {
      UpdateBatch(outer, batch);
    }
    batch.size = batch.repeats = 0;
  }

  void UpdateBatch(int64_t outer, const Batch& batch) const {
    Blocks blocks;
    const int64_t parent = region_.outer.Offset(outer),
                  dense = job_.SlotOffset(outer, 0) - job_.SlotOffset(0, 0);
    if (info_.has_gradient) {
      gradient_.staging().gather(job_.grad.data, region_.DenseOffset(outer, 0), batch.grad,
                                 blocks.grad, batch.size);
    }
    for (int64_t r = 0; info_.has_gradient && r < batch.repeats; ++r) {
      const auto& run = batch.repeated[r];
      gradient_.Sum(outer, run.entry, run.index, run.count, blocks.grad + run.place);
    }
    cpu::Run<Real> run{{}, blocks.grad, batch.size, 0};
    for (int a = 0; a < arrays_; ++a) {
      const Array& array = array_[a];
      run.arrays[a] = blocks.array[a];
      array.staging.gather(array.buffer.data, array.dense ? dense : parent,
                           array.dense ? batch.dense : batch.parent, run.arrays[a], batch.size);
    }
    loop_.Update(&run, 1);
    for (int64_t i = 0; rounds_ && i < batch.size; ++i)
      Round(run.arrays[0][i], parent + batch.parent[i]);
    for (int a = 0; a < arrays_; ++a) {
      const Array& array = array_[a];
      array.staging.scatter(array.buffer.data, array.dense ? dense : parent,
                            array.dense ? batch.dense : batch.parent, run.arrays[a], batch.size);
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
  const bool rounds_;
  const uint32_t rounding_key_;
  const bool in_batches_;
  Region bands_;  // The region, with a band of outer indices in place of each.
  Array array_[kArrays];
  bool all_in_place_ = true;
};

}  // namespace

std::unique_ptr<Traversal> Traversal::For(const UpdateJob& job, const Entries& entries) {
  if (auto rows = ForRows(job, entries)) return rows;
  if (auto columns = ForColumns(job, entries)) return columns;
  if (job.var.dtype == DType::kDouble) return std::make_unique<TraversalIn<double>>(job, entries);
  return std::make_unique<TraversalIn<float>>(job, entries);
}

}  // namespace tso::cpu
