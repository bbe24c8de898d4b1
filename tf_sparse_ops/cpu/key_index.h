// A hash table from keys to rows, in memory that belongs to the caller.
//
// A slot is two words: a key's hash, and its row plus one, or zeros. Probing is linear, and the
// entries of a run stay in order of their hash. So the layout depends only on which keys are held,
// and a removal leaves no trace that would slow later searches. _backends/key_maps.py has the twin.
#pragma once

#include <cstdint>
#include <utility>

#include "tf_sparse_ops/core/hashing.h"

namespace tso::cpu {

// Every loop is bounded and every row is checked, since the words may come from a damaged file.
class KeyIndex {
 public:
  static int64_t Words(int64_t rows) { return 4 * rows; }

  // At most half of the slots are ever in use.
  KeyIndex(int64_t* words, int64_t rows)
      : slots_(reinterpret_cast<Slot*>(words)), rows_(rows), count_(2 * rows) {}

  void Prefetch(int64_t key) const { __builtin_prefetch(slots_ + Home(HashKey(key))); }

  // The row of `key`, or -1.
  int64_t Find(int64_t key) const {
    const int64_t at = SlotOf(HashKey(key));
    return at < 0 || slots_[at].row_and_one > rows_ ? -1 : slots_[at].row_and_one - 1;
  }

  // `key` must be absent.
  void Insert(int64_t key, int64_t row) {
    Slot moving{HashKey(key), static_cast<uint64_t>(row) + 1};
    int64_t at = Home(moving.hash);
    for (int64_t probes = 0; moving.row_and_one && probes < count_; ++probes, at = Next(at)) {
      Slot& slot = slots_[at];
      const int64_t lead = Distance(moving, at) - Distance(slot, at);
      if (!slot.row_and_one || lead > 0 || (lead == 0 && moving.hash < slot.hash)) {
        std::swap(slot, moving);
      }
    }
  }

  void Remove(int64_t key) {
    int64_t at = SlotOf(HashKey(key));
    if (at < 0) return;
    for (int64_t probes = 0; probes < count_; ++probes, at = Next(at)) {
      const Slot& next = slots_[Next(at)];
      if (!next.row_and_one || Distance(next, Next(at)) == 0) break;
      slots_[at] = next;
    }
    slots_[at] = {};
  }

 private:
  struct Slot {
    uint64_t hash, row_and_one;
  };

  int64_t Home(uint64_t hash) const { return (hash >> 32) * count_ >> 32; }
  int64_t Next(int64_t at) const { return at + 1 == count_ ? 0 : at + 1; }

  // How far an entry at `at` is from its home.
  int64_t Distance(const Slot& slot, int64_t at) const {
    const int64_t distance = at - Home(slot.hash);
    return distance < 0 ? distance + count_ : distance;
  }

  int64_t SlotOf(uint64_t hash) const {
    int64_t at = Home(hash);
    for (int64_t probes = 0; slots_[at].row_and_one && probes < count_; ++probes, at = Next(at)) {
      if (slots_[at].hash == hash) return at;
    }
    return -1;
  }

  Slot* const slots_;
  const uint64_t rows_;
  const int64_t count_;
};

}  // namespace tso::cpu
