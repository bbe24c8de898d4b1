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

// For ids that each pick one element of a vector.
template <typename Word, typename Id>
void CopySingly(const CopyJob& job, int64_t begin, int64_t end) {
  constexpr int64_t kAhead = 32;
  const Id* const ids = job.indices.As<Id>();
  Word *const parent = job.parent.As<Word>() + job.region.offset, *const dense =
                                                                      job.dense.As<Word>();
  const uint64_t keys = job.region.keyed.count;
  const int64_t pitch = job.region.keyed.stride[0];
  const auto is_inside = [&](int64_t j) { return static_cast<uint64_t>(int64_t{ids[j]}) < keys; };
  const bool to_parent = job.to_parent;
  for (int64_t j = begin; j < end; ++j) {
    if (j + kAhead < end && is_inside(j + kAhead)) {
      __builtin_prefetch(parent + ids[j + kAhead] * pitch);
    }
    if (!to_parent) {
      dense[j] = is_inside(j) ? parent[ids[j] * pitch] : 0;
    } else if (is_inside(j)) {
      parent[ids[j] * pitch] = dense[j];
    }
  }
}

}  // namespace

Status Copy(const CopyJob& job, const Threads& threads) {
  const Region& region = job.region;
  if (region.gathered && region.coordinates == 1 && region.keyed.rank <= 1 && job.sign == 0 &&
      region.outer.count == 1 && region.inner.count == 1) {
    if (!job.skip_bad_ids) TSO_RETURN_IF_ERROR(CheckIds(region, job.indices));
    const auto copy = VisitWord(job.parent.dtype, [&](auto word) {
      return job.indices.dtype == DType::kInt32 ? CopySingly<decltype(word), int32_t>
                                                : CopySingly<decltype(word), int64_t>;
    });
    // One thread writes them in their order, in less time than a sort would take.
    threads.For(region.ids, job.to_parent ? Max<int64_t>(region.ids, 1) : 8 * Grain(region),
                [&](int64_t begin, int64_t end) { copy(job, begin, end); });
    return {};
  }
  Grouping grouping;
  // A read needs no order, but ids that serve many outer indices are worth visiting in memory's.
  const bool sort = job.to_parent || region.outer.count >= 8;
  TSO_RETURN_IF_ERROR(grouping.Build(region, job.indices, job.skip_bad_ids, sort));
  const auto copy = VisitWord(job.parent.dtype, [&](auto word) {
    return job.sign == 0 ? CopyPiece<decltype(word)> : AddPiece<decltype(word)>;
  });
  threads.For(region.Count(), Grain(region),
              [&](int64_t begin, int64_t end) { copy(job, grouping.entries(), begin, end); });
  return {};
}

}  // namespace tso::cpu
