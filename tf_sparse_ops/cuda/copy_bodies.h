// What each GPU thread does to copy a region. threads.h has the rules that a body keeps.
#pragma once

#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/cuda/pack.h"

namespace tso::cuda {

// Item: an id.
struct PackEntry {
  Region region;
  Buffer indices;
  Entries entries;
  uint64_t* words;

  TSO_HOST_DEVICE void operator()(int64_t position) const {
    words[position] = entries.Pack(region.Key(indices, position), position);
  }
};

// Item: a pack of the region.
template <typename Word, int kWidth>
struct CopyPack {
  using Words = Pack<Word, kWidth>;

  CopyJob job;
  Entries entries;
  Tiling tiling;

  TSO_HOST_DEVICE void operator()(int64_t item) const {
    const Region& region = job.region;
    const Tiling::Place place = tiling.Locate(item);
    const int64_t key = entries.Key(place.entry);
    Words& dense =
        Words::At(job.dense.data,
                  region.DenseOffset(place.outer, entries.Position(place.entry)) + place.index);
    if (key >= region.keyed.count) {
      if (!job.to_parent) dense = Words{};
      return;
    }
    Words& parent = Words::At(
        job.parent.data, region.ParentOffset(place.outer, key) + region.inner.Offset(place.index));
    if (!job.to_parent) {
      dense = parent;
    } else if (entries.IsLast(place.entry)) {
      parent = job.sign == 0 ? dense : Added(parent, place);
    }
  }

  // `sum` with the values of every entry of a key, of which `place` has the last.
  TSO_HOST_DEVICE Words Added(Words sum, const Tiling::Place& place) const {
    const uint64_t sign = job.sign;
    int64_t j = place.entry;
    do {
      const int64_t row = job.region.DenseOffset(place.outer, entries.Position(j));
      const Words term = Words::At(job.dense.data, row + place.index);
      TSO_UNROLL
      for (int i = 0; i < kWidth; ++i) sum.value[i] += sign * term.value[i];
    } while (!entries.IsFirst(j--));
    return sum;
  }
};

}  // namespace tso::cuda
