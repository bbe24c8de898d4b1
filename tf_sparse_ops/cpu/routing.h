// Sorts the ids of a batch by the worker that has their rows, and undoes that at this worker.
//
// Of n workers, number `id % n` has the row of an id, as its row `id / n`. A key goes by its hash.
// The worker is asked for *pieces*, and answers each with one row. A piece is either those ids of
// one bag that the worker has, which it sums, or one id with all its repeats in the batch.
//
// The message to a worker has, for each feature: the number of pieces, the number of ids, the
// length of each piece, and the ids. A piece of repeats lists its id once.
#pragma once

#include <optional>
#include <vector>

#include "tf_sparse_ops/core/array.h"
#include "tf_sparse_ops/cpu/key_map.h"

namespace tso::cpu {

struct Feature {
  Buffer ids;
  int64_t count = 0;       // Of the ids.
  Words splits;            // Bag b holds the ids from splits[b] up to splits[b + 1].
  int64_t limit = 0;       // Ids are below it. With 0 they are keys.
  bool mask_zero = false;  // Whether id 0 is padding, which is not sent.
  bool merges = false;     // Whether a piece is one id with its repeats.
};

// A term of a bag's sum: which piece of which worker. `position` is that of its first id.
struct Pick {
  int64_t bag, worker, piece, position, ids;
};

// What one feature asks of all workers.
class Route {
 public:
  Status Build(const Feature& feature, int64_t workers);

  // The first id that is out of range. Such ids are left out.
  std::optional<int64_t> bad_id() const { return bad_id_; }
  const std::vector<Pick>& picks() const { return picks_; }

  int64_t Pieces(int64_t worker) const { return lengths_[worker].size(); }
  int64_t Words(int64_t worker) const { return 2 + Pieces(worker) + ids_[worker].size(); }

  // Writes this feature's part of the message to `worker`, and returns its end.
  int64_t* Write(int64_t worker, int64_t* message) const;

 private:
  std::vector<std::vector<int64_t>> lengths_, ids_;  // For each worker.
  std::vector<Pick> picks_;
  std::optional<int64_t> bad_id_;
};

// One feature's part of a message.
struct Asked {
  Words lengths, ids;

  // Takes it off the front of `message`, which has at most `most_pieces` for this feature.
  Status Read(bool merges, int64_t most_pieces, Words* message);
};

// Makes bags of what all workers have asked. Each gets `pieces` bags, of which the last may be
// empty. With `merges`, `repeats` gets a number for each id.
void JoinAsked(const std::vector<Asked>& asked, bool merges, int64_t pieces, int64_t* ids,
               int64_t* splits, int64_t* repeats);

}  // namespace tso::cpu
