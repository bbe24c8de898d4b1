// The traversal for single elements at distinct ids on the last axis, such as some columns.
//
// The slots and the gradient are contiguous in the order of the ids, so the rule runs on them in
// place. Only the variable is gathered, and its next line is prefetched in the order of memory.
#include <algorithm>

#include "tf_sparse_ops/cpu/rule_loops.h"
#include "tf_sparse_ops/cpu/scratch.h"
#include "tf_sparse_ops/cpu/staging.h"
#include "tf_sparse_ops/cpu/traversal.h"
#include "tf_sparse_ops/cpu/walk.h"

namespace tso::cpu {
namespace {

constexpr int64_t kBlock = 64;
constexpr int64_t kFewestIds = 8;  // With fewer, the general traversal fills its vectors better.

class ColumnTraversal final : public Traversal {
 public:
  ColumnTraversal(const UpdateJob& job, const Entries& entries)
      : job_(job),
        entries_(entries),
        loop_(job.rule, job.arguments),
        staging_(Staging<float>::For(job.var.dtype)) {}

  Status Prepare(const Threads&) override {
    TSO_RETURN_IF_ERROR(by_position_.Allocate(entries_.count));
    TSO_RETURN_IF_ERROR(ascending_.Allocate(entries_.count));
    for (int64_t j = 0; j < entries_.count; ++j) {
      ascending_.get()[j] = job_.region.keyed.Offset(entries_.Key(j));
      by_position_.get()[entries_.Position(j)] = ascending_.get()[j];
    }
    return {};
  }

  int64_t Items() const override { return job_.region.outer.count; }
  int64_t ItemsPerPiece() const override { return CeilDiv(32768, entries_.count); }

  void Update(int64_t begin, int64_t end) const override {
    const Region& region = job_.region;
    const int64_t ids = entries_.count, size = SizeOf(job_.var.dtype);
    const int slots = InfoOf(job_.rule).slots;
    alignas(64) float var[kBlock];
    for (int64_t outer = begin; outer < end; ++outer) {
      const int64_t line = region.offset + region.outer.Offset(outer);
      const int64_t next = region.offset + region.outer.Offset(std::min(outer + 1, end - 1));
      // Some processors gain little from the prefetches, but stream reads in the order of memory.
      for (int64_t j = 0; j < ids; ++j) Touch((line + ascending_.get()[j]) * size);
      for (int64_t first = 0; first < ids; first += kBlock) {
        const int64_t count = std::min(kBlock, ids - first), dense = outer * ids + first;
        for (int64_t j = first; j < first + count; ++j) {
          __builtin_prefetch(job_.var.As<char>() + (next + ascending_.get()[j]) * size, 0, 2);
        }
        Run<float> run{{var}, job_.grad.As<float>() + dense, count, 0};
        for (int s = 0; s < slots; ++s) run.arrays[1 + s] = job_.slots[s].As<float>() + dense;
        staging_.gather(job_.var.data, line, by_position_.get() + first, var, count);
        loop_.Update(&run, 1);
        staging_.scatter(job_.var.data, line, by_position_.get() + first, var, count);
      }
    }
  }

 private:
  // Brings a byte of the variable into the cache, with a read that the compiler must keep.
  void Touch(int64_t byte) const {
    [[maybe_unused]] const char value = static_cast<const volatile char*>(job_.var.data)[byte];
  }

  const UpdateJob& job_;
  const Entries entries_;
  const RuleLoop<float> loop_;
  const Staging<float> staging_;
  Scratch<int64_t> by_position_, ascending_;  // The offsets of the ids in a line.
};

}  // namespace

std::unique_ptr<Traversal> Traversal::ForColumns(const UpdateJob& job, const Entries& entries) {
  const Region& region = job.region;
  const RuleInfo& rule = InfoOf(job.rule);
  bool fits = region.gathered && region.inner.count == 1 && region.outer.count > 1 &&
              region.ids >= kFewestIds && !entries.may_repeat && !rule.by_rows &&
              entries.Key(entries.count - 1) < region.keyed.count &&
              job.var.dtype != DType::kDouble && job.grad.data && job.grad.dtype == DType::kFloat &&
              !job.rounding.AppliesTo(job.var.dtype) && !job.slot_indices.data;
  for (int s = 0; s < rule.slots; ++s) {
    fits &= job.slots[s].dtype == DType::kFloat && !job.slots_like_parent;
  }
  return fits ? std::make_unique<ColumnTraversal>(job, entries) : nullptr;
}

}  // namespace tso::cpu
