#include "tf_sparse_ops/cpu/routing.h"

#include <algorithm>

#include "tf_sparse_ops/cpu/key_index.h"

namespace tso::cpu {

Status Route::Build(const Feature& feature, int64_t workers) {
  const cpu::Words splits = feature.splits;
  if (splits.count == 0 || splits[0] != 0 || splits[splits.count - 1] != feature.count ||
      !std::is_sorted(splits.data, splits.data + splits.count)) {
    return InvalidArgument("splits must rise from 0 to the number of ids, ", feature.count, ".");
  }
  lengths_.resize(workers);
  ids_.resize(workers);
  for (std::vector<int64_t>& own : ids_) own.reserve(feature.count / workers * 9 / 8);
  const int64_t room = feature.merges ? feature.count : 0;
  std::vector<int64_t> index_words(KeyIndex::Words(room));
  KeyIndex pieces(index_words.data(), room);  // The piece of each id that has been seen.
  std::vector<int64_t> last_pick(workers, -1);

  for (int64_t bag = 0; bag + 1 < splits.count; ++bag) {
    const int64_t first_pick = picks_.size();
    for (int64_t j = splits[bag]; j < splits[bag + 1]; ++j) {
      const int64_t id = feature.ids.GetInteger(j);
      if (feature.mask_zero && id == 0) continue;
      if (feature.limit > 0 && (id < 0 || id >= feature.limit)) {
        bad_id_ = bad_id_.value_or(id);
        continue;
      }
      // The index of a key map goes by the high half of the hash.
      const int64_t worker = (feature.limit > 0 ? id : HashKey(id) & 0xffffffff) % workers;
      const int64_t sent = feature.limit > 0 ? id / workers : id;
      std::vector<int64_t>& lengths = lengths_[worker];
      int64_t piece = feature.merges ? pieces.Find(id) : -1;
      if (piece < 0) ids_[worker].push_back(sent);
      if (feature.merges || last_pick[worker] < first_pick) {
        if (piece < 0) {
          piece = lengths.size();
          lengths.push_back(0);
          if (feature.merges) pieces.Insert(id, piece);
        }
        last_pick[worker] = picks_.size();
        picks_.push_back({bag, worker, piece, j, 0});
      }
      Pick& pick = picks_[last_pick[worker]];
      ++pick.ids;
      ++lengths[pick.piece];
    }
  }
  return {};
}

int64_t* Route::Write(int64_t worker, int64_t* message) const {
  *message++ = Pieces(worker);
  *message++ = ids_[worker].size();
  message = std::copy(lengths_[worker].begin(), lengths_[worker].end(), message);
  return std::copy(ids_[worker].begin(), ids_[worker].end(), message);
}

Status Asked::Read(bool merges, int64_t most_pieces, Words* message) {
  const auto damaged = [] {
    return InvalidArgument(
        "A worker's message does not fit the features. All workers must look up the same ones.");
  };
  const int64_t room = message->count - 2;
  if (room < 0) return damaged();
  const int64_t pieces = (*message)[0], count = (*message)[1];
  if (pieces < 0 || pieces > Min(most_pieces, room) || count < 0 || count > room - pieces) {
    return damaged();
  }
  lengths = {message->data + 2, pieces};
  ids = {lengths.data + pieces, count};
  *message = {ids.data + count, room - pieces - count};
  int64_t left = count;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const int64_t listed = merges ? 1 : lengths[piece];
    if (lengths[piece] < 1 || listed > left) return damaged();
    left -= listed;
  }
  return left == 0 ? Status{} : damaged();
}

void JoinAsked(const std::vector<Asked>& asked, bool merges, int64_t pieces, int64_t* ids,
               int64_t* splits, int64_t* repeats) {
  int64_t end = *splits++ = 0;
  for (const Asked& one : asked) {
    ids = std::copy_n(one.ids.data, one.ids.count, ids);
    if (merges) repeats = std::copy_n(one.lengths.data, one.lengths.count, repeats);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      if (piece < one.lengths.count) end += merges ? 1 : one.lengths[piece];
      *splits++ = end;
    }
  }
}

}  // namespace tso::cpu
