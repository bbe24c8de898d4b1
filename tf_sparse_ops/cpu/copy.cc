#include <cstring>

#include "tf_sparse_ops/cpu/cpu.h"
#include "tf_sparse_ops/cpu/grouping.h"
#include "tf_sparse_ops/cpu/walk.h"

namespace tso::cpu {
namespace {

template <typename Word>
TSO_HOST_DEVICE void CopyRun(const Word* from, int64_t from_stride, Word* to, int64_t to_stride,
                             int64_t length) {
  if (from_stride == 1 && to_stride == 1 && length >= 8) {
    std::memcpy(to, from, length * sizeof(Word));
  } else {
    for (int64_t i = 0; i < length; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

// For ids on the last axis, where the general walk would cost ten times the copy.
template <typename Word>
void CopyElements(const CopyJob& job, const Entries entries, int64_t begin, int64_t end) {
  const Region& region = job.region;
  const int64_t ids = region.ids, keys = region.keyed.count, pitch = region.keyed.stride[0];
  const bool to_parent = job.to_parent;
  for (int64_t outer = begin / ids; outer * ids < end; ++outer) {
    Word* const parent = job.parent.As<Word>();
    Word* const dense = job.dense.As<Word>() + outer * ids;
    const int64_t start = region.ParentOffset(outer, 0), last = std::min(ids, end - outer * ids);
    for (int64_t j = std::max<int64_t>(0, begin - outer * ids); j < last; ++j) {
      const int64_t key = entries.Key(j);
      if (!to_parent) {
        dense[entries.Position(j)] = key < keys ? parent[start + key * pitch] : 0;
      } else if (key < keys && entries.IsLast(j)) {
        parent[start + key * pitch] = dense[entries.Position(j)];
      }
    }
  }
}

template <typename Word>
void CopyPiece(const CopyJob& job, const Entries entries, int64_t begin, int64_t end) {
  const Region& region = job.region;
  if (region.inner.count == 1 && region.keyed.rank <= 1) {
    return CopyElements<Word>(job, entries, begin, end);
  }
  const int64_t stride = region.inner.RunStride(), ahead = PrefetchCount(region.inner);
  ForEachRow(region, begin, end, [&](const Row& row) {
    if (ahead > 1 && row.entry + 2 * kPrefetchRows < entries.count) {
      const int64_t key = entries.Key(row.entry + 2 * kPrefetchRows);
      Prefetch(job.parent, region.ParentOffset(row.outer, key), ahead);
    }
    const int64_t key = entries.Key(row.entry);
    Word* dense = job.dense.As<Word>() + region.DenseOffset(row.outer, entries.Position(row.entry));
    if (key >= region.keyed.count) {
      if (!job.to_parent) std::fill(dense + row.begin, dense + row.end, Word{0});
      return;
    }
    if (job.to_parent && !entries.IsLast(row.entry)) return;
    Word* parent = job.parent.As<Word>() + region.ParentOffset(row.outer, key);
    ForEachRun(region.inner, row, [&](int64_t index, int64_t offset, int64_t length) {
      if (job.to_parent) {
        CopyRun(dense + index, 1, parent + offset, stride, length);
      } else {
        CopyRun(parent + offset, stride, dense + index, 1, length);
      }
    });
  });
}

// The first entry of a key adds for all of its entries, so that no two threads write one place.
template <typename Word>
void AddPiece(const CopyJob& job, const Entries entries, int64_t begin, int64_t end) {
  const Region& region = job.region;
  const int64_t stride = region.inner.RunStride();
  const uint64_t sign = job.sign;
  ForEachRow(region, begin, end, [&](const Row& row) {
    const int64_t key = entries.Key(row.entry);
    if (key >= region.keyed.count || !entries.IsFirst(row.entry)) return;
    Word* parent = job.parent.As<Word>() + region.ParentOffset(row.outer, key);
    int64_t j = row.entry;
    do {
      const Word* dense = job.dense.As<Word>() + region.DenseOffset(row.outer, entries.Position(j));
      ForEachRun(region.inner, row, [&](int64_t index, int64_t offset, int64_t length) {
        for (int64_t i = 0; i < length; ++i) parent[offset + i * stride] += sign * dense[index + i];
      });
    } while (!entries.IsLast(j++));
  });
}

}  // namespace

Status Copy(const CopyJob& job, const Threads& threads) {
  const Region& region = job.region;
  // Single elements are written by one thread, in their order, in less time than a sort takes.
  const bool in_order = job.to_parent && region.Count() == region.ids;
  Grouping grouping;
  // A read needs no order, but ids that serve many outer indices are worth visiting in memory's.
  const bool sort = job.to_parent ? !in_order : region.outer.count >= 8;
  TSO_RETURN_IF_ERROR(grouping.Build(region, job.indices, job.skip_bad_ids, sort));
  const auto copy = VisitWord(job.parent.dtype, [&](auto word) {
    return job.sign == 0 ? CopyPiece<decltype(word)> : AddPiece<decltype(word)>;
  });
  threads.For(region.Count(), in_order ? Max<int64_t>(region.ids, 1) : Grain(region),
              [&](int64_t begin, int64_t end) { copy(job, grouping.entries(), begin, end); });
  return {};
}

}  // namespace tso::cpu
