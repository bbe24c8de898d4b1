// Gives keys the rows of a table. All of its state is one int64 array, which starts as zeros.
//
// docs/saving.md has the layout. A call that fails has changed nothing.
#pragma once

#include <string_view>
#include <vector>

#include "tf_sparse_ops/core/array.h"
#include "tf_sparse_ops/cpu/threads.h"

namespace tso::cpu {

// The attributes of the KeyMap* ops, which docs/ops.md describes.
struct KeyMapSpec {
  enum Evict { kNone, kLru, kLfu };

  int64_t capacity = 0, waiting = 0;
  int64_t min_count = 1, evict = kLru, hold = 0, grace = 0, mask_zero = 0;
};

// A vector of int64 in the caller's memory.
struct Words {
  int64_t* data = nullptr;
  int64_t count = 0;

  static Status Of(std::string_view name, const Array& array, Words* words);
  int64_t& operator[](int64_t i) const { return data[i]; }
};

class KeyMap {
 public:
  static int64_t WordsFor(const KeyMapSpec& spec);

  // Checks the spec and the size of the state. The other methods need this to have passed.
  Status Open(const KeyMapSpec& spec, Words state);

  // The row of each key, or -1.
  void Find(Words keys, Words rows, const Threads& threads) const;

  // The same, after it has counted the keys and given rows to those that are due. `fresh` gets the
  // first position of each of those, and `fresh_count` their number.
  Status Admit(Words keys, Words rows, Words fresh, int64_t* fresh_count, const Threads& threads);

  // How many rows have got a new key since they were last taken.
  int64_t Renewed() const;

  // Takes as many of them as `rows` holds, and fills up with -1. `release` ends the hold.
  void TakeRenewed(Words rows, bool release);

  // Sets the key and score of some rows of the table, or of the waiting list. 0 frees a row.
  Status Place(Words rows, Words keys, Words scores, bool in_waiting_list);

  // Forgets `keys`, and unless `unseen_for` is negative all that so many of the last calls of Admit
  // have not seen. Returns the rows that this has freed.
  std::vector<int64_t> Remove(Words keys, int64_t unseen_for);

 private:
  // Converts scores that were loaded from a map with another eviction rule.
  void AdoptScores();

  KeyMapSpec spec_;
  int64_t *header_ = nullptr, *table_ = nullptr, *waiting_ = nullptr;
  int64_t *renewed_ = nullptr, *is_renewed_ = nullptr;  // A list of rows, and a bit for each row.
};

}  // namespace tso::cpu
