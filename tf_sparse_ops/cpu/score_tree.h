// A score for each row, from which the lowest can be found without a look at all of them.
//
// The scores come first. Each further level holds the least of every eight of the level before,
// which are one cache line, until a level has at most eight. Levels start at multiples of eight.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "tf_sparse_ops/core/platform.h"

namespace tso::cpu {

class ScoreTree {
 public:
  static constexpr int64_t kFanIn = 8;

  static int64_t Padded(int64_t count) { return CeilDiv(count, kFanIn) * kFanIn; }
  static int64_t Words(int64_t rows) {
    return Padded(rows) + (rows > kFanIn ? Words(CeilDiv(rows, kFanIn)) : 0);
  }

  ScoreTree(int64_t* words, int64_t rows) {
    for (int64_t count = rows;; count = CeilDiv(count, kFanIn)) {
      levels_.push_back({words, count});
      if (count <= kFanIn) break;
      words += Padded(count);
    }
  }

  int64_t operator[](int64_t row) const { return levels_[0].values[row]; }
  void Prefetch(int64_t row) const { __builtin_prefetch(levels_[0].values + row); }

  void Set(int64_t place, int64_t score) {
    for (const Level& level : levels_) {
      const int64_t old = std::exchange(level.values[place], score);
      const int64_t first = place / kFanIn * kFanIn, end = Min(first + kFanIn, level.count);
      int64_t least = score;
      for (int64_t i = first; i < end; ++i) least = Min(least, level.values[i]);
      if (score >= old ? least <= old : least < score) return;  // The next level stays as it is.
      place /= kFanIn;
      score = least;
    }
  }

  // The `count` rows that come first by score and then by number, in no particular order.
  std::vector<int64_t> Lowest(int64_t count) const {
    // They lie under the `count` lowest entries of each level.
    std::vector<std::pair<int64_t, int64_t>> kept = {{0, 0}}, found;
    std::pair<int64_t, int64_t> limit{INT64_MAX, INT64_MAX};
    for (auto level = levels_.rbegin(); level != levels_.rend(); ++level) {
      found.clear();
      for (size_t k = 0; k < kept.size(); ++k) {
        if (k + 8 < kept.size()) __builtin_prefetch(level->values + kept[k + 8].second * kFanIn);
        const int64_t first = kept[k].second * kFanIn;
        for (int64_t i = first; i < Min(first + kFanIn, level->count); ++i) {
          if (std::pair(level->values[i], i) <= limit) found.emplace_back(level->values[i], i);
        }
      }
      if (static_cast<int64_t>(found.size()) >= count) {
        std::nth_element(found.begin(), found.begin() + count - 1, found.end());
        found.resize(count);
        limit = {found.back().first, found.back().second * kFanIn + kFanIn - 1};
      }
      kept.swap(found);
    }
    std::vector<int64_t> rows;
    for (const auto& [score, row] : kept) rows.push_back(row);
    return rows;
  }

 private:
  struct Level {
    int64_t* values;
    int64_t count;
  };

  std::vector<Level> levels_;
};

}  // namespace tso::cpu
