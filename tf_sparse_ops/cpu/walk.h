// Walks a region in runs: stretches of evenly spaced elements that are contiguous in dense arrays.
#pragma once

#include <algorithm>
#include <cstdint>

#include "tf_sparse_ops/core/entries.h"

namespace tso::cpu {

// Elements per piece of parallel work. Narrow rows count for more, since each is a cache miss.
inline int64_t Grain(const Region& region) {
  return region.gathered && region.inner.count < 16 ? 4096 : 32768;
}

// The part [begin, end) of the inner box of one entry.
struct Row {
  int64_t outer, entry, begin, end;
};

// Calls visit(row) for the elements [begin, end) of the region, taken in the order of its entries.
template <typename Visitor>
TSO_HOST_DEVICE void ForEachRow(const Region& region, int64_t begin, int64_t end, Visitor visit) {
  const int64_t width = region.inner.count, ids = region.ids;
  Row row{begin / width / ids, begin / width % ids, begin % width, 0};
  for (int64_t left = end - begin; left > 0; row.begin = 0) {
    row.end = std::min(width, row.begin + left);
    visit(row);
    left -= row.end - row.begin;
    if (++row.entry == ids) {
      row.entry = 0;
      ++row.outer;
    }
  }
}

// Calls visit(index in the inner box, offset from the row's start in the parent, length).
template <typename Visitor>
TSO_HOST_DEVICE void ForEachRun(const Axes& inner, const Row& row, Visitor visit) {
  if (inner.rank <= 1) return visit(row.begin, row.begin * inner.stride[0], row.end - row.begin);
  const int64_t run = inner.RunLength();
  int64_t length = run - row.begin % run;
  for (int64_t i = row.begin; i < row.end; i += length, length = run) {
    visit(i, inner.Offset(i), std::min(length, row.end - i));
  }
}

// How many rows ahead to prefetch, and how much of each. The hardware follows a long row by itself.
constexpr int64_t kPrefetchRows = 8;
constexpr int64_t kPrefetchBytes = 512;
constexpr int64_t kLineBytes = 64;

// The address need not be valid.
TSO_HOST_DEVICE void PrefetchBytes(const void* array, uint64_t offset, int64_t count) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(array) + offset;
  const int64_t bytes = std::min(count, kPrefetchBytes);
  for (int64_t i = 0; i < bytes; i += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(begin + i));
  }
  if (begin % kLineBytes != 0) __builtin_prefetch(reinterpret_cast<const void*>(begin + bytes - 1));
}

TSO_HOST_DEVICE void Prefetch(const Buffer& buffer, int64_t offset, int64_t count) {
  const uint64_t size = SizeOf(buffer.dtype);
  PrefetchBytes(buffer.data, offset * size, count * size);
}

TSO_HOST_DEVICE void PrefetchElement(const Buffer& buffer, int64_t offset) {
  const uintptr_t array = reinterpret_cast<uintptr_t>(buffer.data);
  __builtin_prefetch(reinterpret_cast<const void*>(array + offset * SizeOf(buffer.dtype)));
}

// How many elements from the start of a row are worth prefetching.
inline int64_t PrefetchCount(const Axes& inner) {
  return inner.RunStride() == 1 ? inner.RunLength() : 1;
}

}  // namespace tso::cpu
