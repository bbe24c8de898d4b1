// A fixed number of rows, each of which may belong to a key, with a score that says how it is used.
#pragma once

#include "tf_sparse_ops/cpu/key_index.h"
#include "tf_sparse_ops/cpu/score_tree.h"

namespace tso::cpu {

// When a key was last seen, as the number of a lookup from 1, and how often it has been.
struct Use {
  static constexpr int kCountBits = 24, kTimeBits = 39;
  static constexpr int64_t kLargestCount = (int64_t{1} << kCountBits) - 1;
  static constexpr int64_t kLatestTime = (int64_t{1} << kTimeBits) - 1;

  int64_t time = 0, count = 0;
};

// Its words are the key of each row, the ScoreTree and the KeyIndex. A row without a key scores 0.
class Roster {
 public:
  static int64_t Words(int64_t rows) {
    return ScoreTree::Padded(rows) + ScoreTree::Words(rows) +
           ScoreTree::Padded(KeyIndex::Words(rows));
  }

  // Rows from `used` on have never had a key. Scores go by the count first if `by_count`.
  Roster(int64_t* words, int64_t rows, int64_t* used, bool by_count)
      : scores(words + ScoreTree::Padded(rows), rows),
        index(words + ScoreTree::Padded(rows) + ScoreTree::Words(rows), rows),
        keys_(words),
        rows_(rows),
        used_(*used),
        by_count_(by_count) {}

  Use UseOf(int64_t row) const {
    const int64_t score = scores[row];
    return by_count_ ? Use{score & Use::kLatestTime, score >> Use::kTimeBits & Use::kLargestCount}
                     : Use{score >> Use::kCountBits & Use::kLatestTime, score & Use::kLargestCount};
  }

  int64_t ScoreOf(Use use) const {
    const int64_t count = Min(use.count, Use::kLargestCount);
    return by_count_ ? count << Use::kTimeBits | use.time : use.time << Use::kCountBits | count;
  }

  // The time of the latest use, or -1 if some score cannot be that of a use up to the time `now`.
  int64_t LatestUse(int64_t now) const {
    int64_t latest = 0;
    for (int64_t row = 0; row < used_; ++row) {
      if (scores[row] == 0) continue;
      const Use use = UseOf(row);
      if (use.count == 0 || use.time == 0 || use.time > now) return -1;
      latest = Max(latest, use.time);
    }
    return latest;
  }

  // Rewrites the scores, which are in the order of `other`, a roster on the same words.
  void ConvertFrom(const Roster& other) {
    for (int64_t row = 0; row < used_; ++row) scores.Set(row, ScoreOf(other.UseOf(row)));
  }

  // A count of 1 stays, since a score of 0 would free the row.
  void HalveCounts() {
    for (int64_t row = 0; row < used_; ++row) {
      const Use use = UseOf(row);
      if (use.count > 1) scores.Set(row, ScoreOf({use.time, use.count / 2}));
    }
  }

  // Up to `count` rows for new keys, ascending: unused ones, then freed ones if `takes_freed`, and
  // then the lowest of those that were last seen before the time `before`.
  std::vector<int64_t> Choose(int64_t count, int64_t before, bool takes_freed = true) const {
    const int64_t unused = Min(count, rows_ - used_), needed = count - unused;
    std::vector<int64_t> rows;
    for (int64_t asked = count; needed > 0; asked *= 2) {
      rows = scores.Lowest(asked);
      const auto stays = [&](int64_t row) {
        return row >= used_ || (scores[row] == 0 ? !takes_freed : UseOf(row).time >= before);
      };
      rows.erase(std::remove_if(rows.begin(), rows.end(), stays), rows.end());
      if (static_cast<int64_t>(rows.size()) >= needed || asked >= rows_) break;
    }
    if (static_cast<int64_t>(rows.size()) > needed) {
      std::nth_element(rows.begin(), rows.begin() + needed, rows.end(), [&](int64_t a, int64_t b) {
        return std::pair(scores[a], a) < std::pair(scores[b], b);
      });
      rows.resize(needed);
    }
    std::sort(rows.begin(), rows.end());
    for (int64_t i = 0; i < unused; ++i) rows.push_back(used_ + i);
    return rows;
  }

  void PrefetchKey(int64_t row) const { __builtin_prefetch(keys_ + row); }
  void PrefetchSlot(int64_t row) const { index.Prefetch(keys_[row]); }

  void Vacate(int64_t row) {
    if (scores[row] != 0) index.Remove(keys_[row]);
    keys_[row] = 0;
    scores.Set(row, 0);
  }

  // Frees the rows of `count` keys, and of all that were last seen before the time `before`.
  std::vector<int64_t> Remove(const int64_t* keys, int64_t count, int64_t before) {
    std::vector<int64_t> rows;
    for (int64_t j = 0; j < count; ++j) {
      if (j + 16 < count) index.Prefetch(keys[j + 16]);
      if (const int64_t row = index.Find(keys[j]); row >= 0) Vacate(rows.emplace_back(row));
    }
    for (int64_t row = 0; before > 1 && row < used_; ++row) {
      if (scores[row] != 0 && UseOf(row).time < before) Vacate(rows.emplace_back(row));
    }
    return rows;
  }

  // `key` must have no row. Returns whether another key has lost this one.
  bool Give(int64_t row, int64_t key, int64_t score) {
    const bool was_taken = scores[row] != 0;
    if (was_taken) index.Remove(keys_[row]);
    index.Insert(keys_[row] = key, row);
    scores.Set(row, score);
    used_ = Max(used_, row + 1);
    return was_taken;
  }

  ScoreTree scores;
  KeyIndex index;

 private:
  int64_t* const keys_;
  const int64_t rows_;
  int64_t& used_;
  const bool by_count_;
};

}  // namespace tso::cpu
