// Ids grouped by key, and the one order in which the gradients of a repeated id are summed.
#pragma once

#include <cstdint>

#include "tf_sparse_ops/core/region.h"

namespace tso {

// A very frequent id must not become one long serial sum. So every aligned tile of 32, 32^2, ...
// sorted entries that holds a single key is summed ahead, in parallel, and then counts as one term.
// The order depends on the ids alone, never on the device or on the number of threads.
constexpr int kTileBits = 5;
constexpr int kTileFanIn = 1 << kTileBits;
constexpr int kTileLevels = 3;

// One word per id, the key above the position. Once sorted, the entries of a key are neighbours in
// order of position, and those out of range come last.
struct Entries {
  const uint64_t* words = nullptr;  // If null, entry j has key j and position j.
  int position_bits = 0;
  int64_t count = 0;
  bool may_repeat = false;  // If false, each entry stands alone, and they need not be sorted.
  const int32_t* bag_of = nullptr;  // If the ids are in bags, the bag at each position.
  int64_t first_key = 0;  // What a word adds to its key, so that several lists can share a sort.

  TSO_HOST_DEVICE uint64_t Pack(int64_t key, int64_t position) const {
    return static_cast<uint64_t>(first_key + key) << position_bits | position;
  }
  TSO_HOST_DEVICE int64_t Key(int64_t j) const {
    return words ? (words[j] >> position_bits) - first_key : j;
  }
  TSO_HOST_DEVICE int64_t Position(int64_t j) const {
    return words ? words[j] & ((uint64_t{1} << position_bits) - 1) : j;
  }
  TSO_HOST_DEVICE int64_t GradientRow(int64_t j) const {
    return bag_of ? bag_of[Position(j)] : Position(j);
  }
  TSO_HOST_DEVICE bool IsFirst(int64_t j) const {
    return !may_repeat || j == 0 || Key(j - 1) != Key(j);
  }
  TSO_HOST_DEVICE bool IsLast(int64_t j) const {
    return !may_repeat || j + 1 == count || Key(j + 1) != Key(j);
  }

  // Level 0 is the entries themselves.
  TSO_HOST_DEVICE static int64_t TileSize(int level) { return int64_t{1} << (kTileBits * level); }
  TSO_HOST_DEVICE int64_t Tiles(int level) const { return count >> (kTileBits * level); }

  // Whether a tile of `level` starts at entry j and holds one key.
  TSO_HOST_DEVICE bool StartsTile(int64_t j, int level) const {
    const int64_t size = TileSize(level);
    return (j & (size - 1)) == 0 && j + size <= count && Key(j + size - 1) == Key(j);
  }

  // The level of the term that starts at entry j: the largest tile there, or 0.
  TSO_HOST_DEVICE int TermLevel(int64_t j) const {
    int level = 0;
    while (level < kTileLevels && StartsTile(j, level + 1)) ++level;
    return level;
  }

  // The tile sums are an array [outer, tiles of all levels, inner], in the arithmetic type.
  TSO_HOST_DEVICE int64_t TilesBelow(int level) const {
    int64_t tiles = 0;
    for (int below = 1; below < level; ++below) tiles += Tiles(below);
    return tiles;
  }
  TSO_HOST_DEVICE int64_t TileSumCount(const Region& region) const {
    return region.outer.count * TilesBelow(kTileLevels + 1) * region.inner.count;
  }

  // Where the term of `level` at entry j starts: in the gradient for level 0, else in the sums.
  TSO_HOST_DEVICE int64_t TermOffset(const Region& region, int64_t outer_index, int64_t j,
                                     int level) const {
    if (level == 0) return region.DenseOffset(outer_index, GradientRow(j));
    const int64_t tile = TilesBelow(level) + (j >> (kTileBits * level));
    return (outer_index * TilesBelow(kTileLevels + 1) + tile) * region.inner.count;
  }
};

}  // namespace tso
