// The gradient as a rule sees it: converted to Real, with repeated ids summed.
#pragma once

#include "tf_sparse_ops/core/entries.h"
#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/cpu/scratch.h"
#include "tf_sparse_ops/cpu/staging.h"
#include "tf_sparse_ops/cpu/threads.h"
#include "tf_sparse_ops/cpu/walk.h"

namespace tso::cpu {

// The entries as the gradient takes them: each alone, if the rule does not sum repeats.
inline Entries AsSummed(Entries entries, const RuleInfo& rule) {
  entries.may_repeat &= rule.sums_repeats;
  return entries;
}

// Whether a row of the gradient is weighted or clipped before the rule sees it.
inline bool IsAltered(const UpdateJob& job) { return job.bags.weights.data || job.clip_value.data; }

template <typename Real>
class SummedGradient {
 public:
  SummedGradient(const UpdateJob& job, const Entries& entries)
      : region_(job.region),
        entries_(AsSummed(entries, InfoOf(job.rule))),
        grad_(job.grad),
        weights_(job.bags.weights.As<Real>()),
        clip_value_(job.clip_value),
        staging_(Staging<Real>::For(job.grad.dtype)),
        sums_staging_(Staging<Real>::For(kDTypeOf<Real>)) {}

  // Sums the tiles of frequent ids. Must come before Read.
  Status SumTiles(const Threads& threads) {
    for (int level = 1; level <= kTileLevels && HasTile(level); ++level) {
      if (level == 1) TSO_RETURN_IF_ERROR(sums_.Allocate(entries_.TileSumCount(region_)));
      Region tiles = region_;
      tiles.ids = entries_.Tiles(level);
      threads.For(tiles.Count(), 2048, [&](int64_t begin, int64_t end) {
        ForEachRow(tiles, begin, end, [&](const Row& tile) { SumTile(tile, level); });
      });
    }
    return {};
  }

  // Whether the gradient of the key whose first entry is `entry` can be used where it lies.
  TSO_HOST_DEVICE bool IsInPlace(int64_t entry) const {
    return grad_.dtype == kDTypeOf<Real> && !weights_ && !clip_value_.data &&
           entries_.IsLast(entry);
  }

  // Elements [index, index + count) for the key whose first entry is `entry`. They are returned in
  // place where they can be, and otherwise in `block`.
  TSO_HOST_DEVICE const Real* Read(int64_t outer, int64_t entry, int64_t index, int64_t count,
                                   Real* block) const {
    if (IsInPlace(entry)) {
      return grad_.As<Real>() + entries_.TermOffset(region_, outer, entry, 0) + index;
    }
    Sum(outer, entry, index, count, block);
    return block;
  }

  void Sum(int64_t outer, int64_t entry, int64_t index, int64_t count, Real* block) const {
    for (int64_t j = entry; j == entry || (j < entries_.count && !entries_.IsFirst(j));) {
      const int level = entries_.may_repeat ? entries_.TermLevel(j) : 0;
      if (level == 0 && j + kPrefetchRows < entries_.count) {
        Prefetch(grad_, entries_.TermOffset(region_, outer, j + kPrefetchRows, 0) + index, count);
      }
      Accumulate(level, j, entries_.TermOffset(region_, outer, j, level) + index, j == entry, block,
                 count);
      j += Entries::TileSize(level);
    }
    if (!clip_value_.data) return;
    const Real limit = clip_value_.Get(0);
    for (int64_t i = 0; i < count; ++i) block[i] = Clip(block[i], limit);
  }

  const Staging<Real>& staging() const { return staging_; }

 private:
  bool HasTile(int level) const {
    for (int64_t tile = 0; entries_.may_repeat && tile < entries_.Tiles(level); ++tile) {
      if (entries_.StartsTile(tile * Entries::TileSize(level), level)) return true;
    }
    return false;
  }

  void SumTile(const Row& tile, int level) const {
    const int64_t first = tile.entry * Entries::TileSize(level), count = tile.end - tile.begin;
    if (!entries_.StartsTile(first, level)) return;
    const auto part = [&](int k) {
      const int64_t j = first + k * Entries::TileSize(level - 1);
      return entries_.TermOffset(region_, tile.outer, j, level - 1) + tile.begin;
    };
    Real* sum = sums_.get() + entries_.TermOffset(region_, tile.outer, first, level) + tile.begin;
    for (int k = 0; k < kTileFanIn; ++k) {
      if (level == 1 && k + kPrefetchRows < kTileFanIn) {
        Prefetch(grad_, part(k + kPrefetchRows), count);
      }
      Accumulate(level - 1, first + k, part(k), k == 0, sum, count);
    }
  }

  // `entry` matters only at level 0, for its weight.
  void Accumulate(int level, int64_t entry, int64_t at, bool first, Real* sum,
                  int64_t count) const {
    const Staging<Real>& staging = level == 0 ? staging_ : sums_staging_;
    const void* array = level == 0 ? grad_.data : sums_.get();
    if (level == 0 && weights_) {
      staging.add_scaled(array, at, weights_[entries_.Position(entry)], first, sum, count);
    } else if (first) {
      staging.load(array, at, 1, sum, count);
    } else {
      staging.add(array, at, sum, count);
    }
  }

  const Region& region_;
  const Entries entries_;
  const Buffer grad_;
  const Real* const weights_;
  const Buffer clip_value_;
  const Staging<Real> staging_, sums_staging_;
  Scratch<Real> sums_;
};

}  // namespace tso::cpu
