#include "tf_sparse_ops/cpu/key_map.h"

#include <algorithm>
#include <optional>

#include "tf_sparse_ops/cpu/huge_pages.h"
#include "tf_sparse_ops/cpu/roster.h"

namespace tso::cpu {
namespace {

enum Header {
  kTime,
  kHeldSince,
  kRenewed,
  kUsed,
  kEvictions,
  kWaitingUsed,
  kOrder,
  kFreedWhileHeld,  // If 1, a gradient may yet reach a free row, so none is given out.
  kHeaderWords
};

// What the table's scores go by first. A map that was placed, or saved without this word, has 0.
enum Order { kUnknown, kByTime, kByCount };

Order OrderOf(const KeyMapSpec& spec) {
  return spec.evict == KeyMapSpec::kLfu ? kByCount : kByTime;
}

constexpr int64_t kAhead = 16;  // How many keys ahead to prefetch.
constexpr int64_t kKeysPerPiece = 2048;

// Under kLfu, all counts are halved whenever this many times the capacity have been evicted. A
// stream that drifts evicts more, and so forgets sooner.
constexpr int64_t kTurnoversPerHalving = 4;

int64_t RenewedWords(int64_t rows) { return ScoreTree::Padded(rows + CeilDiv(rows, 64)); }

// A key of the batch that has no row.
struct Newcomer {
  int64_t key, position, count;
  int64_t waits_at = -1, row = -1;
};

// Lists them in order of first sight, and sets their `rows` to -1 less their place in that list.
std::vector<Newcomer> ListNewcomers(Words keys, Words rows) {
  const int64_t absent = std::count(rows.data, rows.data + keys.count, -1);
  std::vector<Newcomer> newcomers;
  std::vector<int64_t> places(int64_t{1} << BitsFor(2 * absent), -1);
  const uint64_t mask = places.size() - 1;
  for (int64_t j = 0; absent > 0 && j < keys.count; ++j) {
    if (rows[j] >= 0) continue;
    uint64_t at = HashKey(keys[j]) & mask;
    while (places[at] >= 0 && newcomers[places[at]].key != keys[j]) at = (at + 1) & mask;
    if (places[at] < 0) {
      places[at] = newcomers.size();
      newcomers.push_back({keys[j], j, 0});
    }
    ++newcomers[places[at]].count;
    rows[j] = -1 - places[at];
  }
  return newcomers;
}

// Gives `rows` to the first of `takers`. Returns how many keys have lost theirs.
int64_t Give(const std::vector<int64_t>& rows, const std::vector<Newcomer*>& takers, int64_t now,
             Roster& roster) {
  int64_t lost = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + 2 * kAhead < rows.size()) roster.PrefetchKey(rows[i + 2 * kAhead]);
    if (i + kAhead < rows.size()) {
      roster.PrefetchSlot(rows[i + kAhead]);
      roster.scores.Prefetch(rows[i + kAhead]);
      roster.index.Prefetch(takers[i + kAhead]->key);
    }
    lost += roster.Give(rows[i], takers[i]->key, roster.ScoreOf({now, takers[i]->count}));
  }
  return lost;
}

// Those with a row leave the list. The others are counted in it, as far as there is room.
void UpdateWaitingList(std::vector<Newcomer>& newcomers, int64_t now, Roster& list) {
  std::vector<Newcomer*> joining;
  for (Newcomer& one : newcomers) {
    if (one.waits_at < 0) {
      if (one.row < 0 && one.count > 0) joining.push_back(&one);
    } else if (one.row >= 0) {
      list.Vacate(one.waits_at);
    } else {
      list.scores.Set(one.waits_at, list.ScoreOf({now, one.count}));
    }
  }
  Give(list.Choose(joining.size(), now), joining, now, list);
}

Status NoRoom(const KeyMapSpec& spec, int64_t needed, int64_t found, int64_t held_lookups) {
  const std::string problem = "The batch has " + ToText(needed) + " new keys, but there is room " +
                              "for " + ToText(found) + " in the table of " + ToText(spec.capacity) +
                              " rows";
  if (spec.evict == KeyMapSpec::kNone) {
    return InvalidArgument(problem, ", which evicts none. Raise its capacity, or let it evict.");
  }
  if (held_lookups == 0) {
    return InvalidArgument(problem, ", since no key of a batch is evicted. Raise its capacity.");
  }
  return InvalidArgument(problem, ". No key of this batch is evicted, nor of the ", held_lookups,
                         " lookups before it, whose gradients one of tf_sparse_ops.optimizers may "
                         "yet apply. Raise the capacity, or apply them.");
}

}  // namespace

Status Words::Of(std::string_view name, const Array& array, Words* words) {
  TSO_RETURN_IF_ERROR(CheckDType(name, array.buffer.dtype, DType::kInt64));
  *words = {array.buffer.As<int64_t>(), array.Count()};
  return CheckShape(name, array.shape, {array.Count()}, "a vector");
}

int64_t KeyMap::WordsFor(const KeyMapSpec& spec) {
  return kHeaderWords + Roster::Words(spec.capacity) + RenewedWords(spec.capacity) +
         Roster::Words(spec.waiting);
}

Status KeyMap::Open(const KeyMapSpec& spec, Words state) {
  if (spec.capacity < 1 || spec.waiting < (spec.min_count > 1) ||
      Max(spec.capacity, spec.waiting) > INT32_MAX || spec.min_count > Use::kLargestCount ||
      spec.grace < 0) {
    return InvalidArgument("capacity = ", spec.capacity, ", waiting = ", spec.waiting,
                           " and min_count = ", spec.min_count,
                           ", but the first two must be below 2^31 and the last below 2^24, and a "
                           "min_count above 1 needs a waiting list.");
  }
  TSO_RETURN_IF_ERROR(CheckShape("key_map", {state.count}, {WordsFor(spec)}, "one of that size"));
  const std::pair<Header, int64_t> limits[] = {{kTime, Use::kLatestTime - 1},
                                               {kHeldSince, state[kTime]},
                                               {kRenewed, spec.capacity},
                                               {kUsed, spec.capacity},
                                               {kEvictions, INT64_MAX / 2},
                                               {kWaitingUsed, spec.waiting},
                                               {kOrder, kByCount},
                                               {kFreedWhileHeld, 1}};
  for (const auto& [field, limit] : limits) {
    if (state[field] >= 0 && state[field] <= limit) continue;
    return InvalidArgument("key_map is damaged: word ", field, " is ", state[field], ".");
  }
  UseHugePages(state.data, state.count * sizeof(int64_t));
  spec_ = spec;
  header_ = state.data;
  table_ = header_ + kHeaderWords;
  renewed_ = table_ + Roster::Words(spec.capacity);
  is_renewed_ = renewed_ + spec.capacity;
  waiting_ = renewed_ + RenewedWords(spec.capacity);
  return {};
}

void KeyMap::Find(Words keys, Words rows, const Threads& threads) const {
  const KeyIndex index = Roster(table_, spec_.capacity, header_ + kUsed, false).index;
  threads.For(keys.count, kKeysPerPiece, [&](int64_t begin, int64_t end) {
    for (int64_t j = begin; j < end; ++j) {
      if (j + kAhead < end) index.Prefetch(keys[j + kAhead]);
      rows[j] = index.Find(keys[j]);
    }
  });
}

void KeyMap::AdoptScores() {
  const Order order = OrderOf(spec_);
  if (header_[kOrder] == order) return;
  Roster own(table_, spec_.capacity, header_ + kUsed, order == kByCount);
  const Roster other(table_, spec_.capacity, header_ + kUsed, order != kByCount);
  // Scores that are read in the wrong order give uses that cannot be, or none as late as the last.
  const int64_t now = header_[kTime];
  if (header_[kOrder] == kUnknown && other.LatestUse(now) <= Max<int64_t>(own.LatestUse(now), 0))
    return;
  own.ConvertFrom(other);
  header_[kOrder] = order;
}

Status KeyMap::Admit(Words keys, Words rows, Words fresh, int64_t* fresh_count,
                     const Threads& threads) {
  AdoptScores();
  Roster table(table_, spec_.capacity, header_ + kUsed, OrderOf(spec_) == kByCount);
  std::optional<Roster> list;
  if (spec_.waiting > 0) list.emplace(waiting_, spec_.waiting, header_ + kWaitingUsed, false);
  const int64_t now = header_[kTime] + 1;
  const int64_t held_since =
      Max<int64_t>(1, Min(now - spec_.grace, header_[kHeldSince] ? header_[kHeldSince] : now));

  Find(keys, rows, threads);
  for (int64_t j = 0; spec_.mask_zero && j < keys.count; ++j) rows[j] = keys[j] ? rows[j] : -1;
  std::vector<Newcomer> newcomers = ListNewcomers(keys, rows);
  std::vector<Newcomer*> due;
  for (size_t i = 0; i < newcomers.size(); ++i) {
    Newcomer& one = newcomers[i];
    if (list && i + kAhead < newcomers.size()) list->index.Prefetch(newcomers[i + kAhead].key);
    if (spec_.mask_zero && one.key == 0) one.count = 0;  // It gets no row, and does not wait.
    if (list && one.count > 0) one.waits_at = list->index.Find(one.key);
    if (one.waits_at >= 0) one.count += list->UseOf(one.waits_at).count;
    if (one.count >= spec_.min_count) due.push_back(&one);
  }

  // Counting the keys that have rows also keeps them from being chosen. `fresh` holds the old
  // scores meanwhile.
  for (int64_t j = 0; j < keys.count; ++j) {
    if (j + kAhead < keys.count) table.scores.Prefetch(Max<int64_t>(rows[j + kAhead], 0));
    if (rows[j] < 0) continue;
    fresh[j] = table.scores[rows[j]];
    table.scores.Set(rows[j], table.ScoreOf({now, table.UseOf(rows[j]).count + 1}));
  }
  const std::vector<int64_t> chosen = table.Choose(
      due.size(), spec_.evict == KeyMapSpec::kNone ? 1 : held_since, !header_[kFreedWhileHeld]);
  if (chosen.size() < due.size()) {
    for (int64_t j = keys.count - 1; j >= 0; --j) {
      if (rows[j] >= 0) table.scores.Set(rows[j], fresh[j]);
    }
    return NoRoom(spec_, due.size(), chosen.size(), now - held_since);
  }

  header_[kTime] = now;
  header_[kOrder] = OrderOf(spec_);
  if (spec_.hold && !header_[kHeldSince]) header_[kHeldSince] = now;
  const int64_t period = kTurnoversPerHalving * spec_.capacity,
                lost = Give(chosen, due, now, table);
  if (spec_.evict == KeyMapSpec::kLfu && header_[kEvictions] % period + lost >= period) {
    table.HalveCounts();
  }
  header_[kEvictions] += lost;
  std::fill_n(fresh.data, fresh.count, -1);
  for (size_t i = 0; i < due.size(); ++i) {
    const int64_t row = due[i]->row = chosen[i], bit = uint64_t{1} << row % 64;
    fresh[i] = due[i]->position;
    if (!(is_renewed_[row / 64] & bit) && header_[kRenewed] < spec_.capacity) {
      renewed_[header_[kRenewed]++] = row;
    }
    is_renewed_[row / 64] |= bit;
  }
  *fresh_count = due.size();
  for (int64_t j = 0; !newcomers.empty() && j < keys.count; ++j) {
    if (rows[j] < 0) rows[j] = newcomers[-1 - rows[j]].row;
  }
  if (list) UpdateWaitingList(newcomers, now, *list);
  return {};
}

int64_t KeyMap::Renewed() const { return header_[kRenewed]; }

void KeyMap::TakeRenewed(Words rows, bool release) {
  if (release) header_[kHeldSince] = header_[kFreedWhileHeld] = 0;
  for (int64_t i = 0; i < rows.count; ++i) {
    const int64_t row = Renewed() > 0 ? std::exchange(renewed_[--header_[kRenewed]], 0) : -1;
    rows[i] = row >= 0 && row < spec_.capacity ? row : -1;
    if (rows[i] >= 0) is_renewed_[row / 64] &= ~(uint64_t{1} << row % 64);
  }
}

Status KeyMap::Place(Words rows, Words keys, Words scores, bool in_waiting_list) {
  const int64_t size = in_waiting_list ? spec_.waiting : spec_.capacity;
  TSO_RETURN_IF_ERROR(CheckShape("keys", {keys.count}, {rows.count}, "rows"));
  TSO_RETURN_IF_ERROR(CheckShape("scores", {scores.count}, {rows.count}, "rows"));
  for (int64_t i = 0; i < rows.count; ++i) {
    if (rows[i] >= 0 && rows[i] < size && scores[i] >= 0) continue;
    return InvalidArgument("rows[", i, "] = ", rows[i], " and scores[", i, "] = ", scores[i],
                           ", but a row must be in [0, ", size, ") and a score not negative.");
  }
  Roster roster(in_waiting_list ? waiting_ : table_, size,
                header_ + (in_waiting_list ? kWaitingUsed : kUsed), false);
  for (int64_t i = 0; i < rows.count; ++i) {
    roster.Vacate(rows[i]);
    if (scores[i] == 0) continue;
    if (const int64_t former = roster.index.Find(keys[i]); former >= 0) roster.Vacate(former);
    roster.Give(rows[i], keys[i], scores[i]);
    if (!in_waiting_list) header_[kOrder] = kUnknown;
  }
  return {};
}

std::vector<int64_t> KeyMap::Remove(Words keys, int64_t unseen_for) {
  AdoptScores();
  const int64_t before = unseen_for < 0 ? 0 : header_[kTime] - unseen_for + 1;
  if (spec_.waiting > 0) {
    Roster list(waiting_, spec_.waiting, header_ + kWaitingUsed, false);
    list.Remove(keys.data, keys.count, before);
  }
  Roster table(table_, spec_.capacity, header_ + kUsed, OrderOf(spec_) == kByCount);
  std::vector<int64_t> rows = table.Remove(keys.data, keys.count, before);
  if (header_[kHeldSince] && !rows.empty()) header_[kFreedWhileHeld] = 1;
  return rows;
}

}  // namespace tso::cpu
