// The key map against std::map, and on words that are damaged.
#include "tf_sparse_ops/cpu/key_map.h"

#include <map>

#include "tests/native/check.h"
#include "tests/native/random.h"
#include "tf_sparse_ops/cpu/roster.h"

namespace tso::test {
namespace {

using Vector = std::vector<int64_t>;

cpu::Words Of(Vector& vector) { return {vector.data(), static_cast<int64_t>(vector.size())}; }

Vector SomeKeys(int64_t most, int64_t range, Random& random) {
  Vector keys(random.Int(0, most));
  for (int64_t& key : keys) key = static_cast<uint64_t>(random.Int(-range, range)) << 40;
  return keys;
}

TEST(keys, the_index_depends_only_on_what_it_holds) {
  Random random(1);
  for (int64_t rows : {1, 2, 7, 300}) {
    Vector words(cpu::KeyIndex::Words(rows));
    cpu::KeyIndex index(words.data(), rows);
    std::map<int64_t, int64_t> held;
    for (int round = 0; round < 3000; ++round) {
      const int64_t key = random.Int(-rows, rows);
      CHECK(index.Find(key) == (held.count(key) ? held[key] : -1), key);
      if (held.erase(key)) {
        index.Remove(key);
      } else if (static_cast<int64_t>(held.size()) < rows) {
        index.Insert(key, held[key] = random.Int(0, rows - 1));
      }
    }
    Vector anew(words.size());
    for (const auto& [key, row] : held) cpu::KeyIndex(anew.data(), rows).Insert(key, row);
    CHECK(anew == words, rows);
  }
}

TEST(keys, the_tree_finds_the_lowest_scores) {
  Random random(2);
  for (int64_t rows : {1, 8, 9, 64, 700}) {
    Vector words(cpu::ScoreTree::Words(rows));
    cpu::ScoreTree tree(words.data(), rows);
    for (int round = 0; round < 200; ++round) {
      for (int n = 0; n < 30; ++n) tree.Set(random.Int(0, rows - 1), random.Int(0, round));
      std::vector<std::pair<int64_t, int64_t>> all;
      for (int64_t row = 0; row < rows; ++row) all.emplace_back(tree[row], row);
      std::sort(all.begin(), all.end());
      Vector found = tree.Lowest(random.Int(1, random.OneIn(2) ? 3 : rows + 2)), expected;
      for (size_t i = 0; i < found.size(); ++i) expected.push_back(all[i].second);
      std::sort(found.begin(), found.end());
      std::sort(expected.begin(), expected.end());
      CHECK(!found.empty() && found == expected, rows, " ", round);
    }
  }
}

TEST(keys, no_two_share_a_row_and_damage_stays_inside_the_map) {
  Random random(3);
  for (int round = 0; round < 60; ++round) {
    const int64_t capacity = random.Pick({1, 9, 100}), min_count = random.Int(1, 3);
    const cpu::KeyMapSpec spec{capacity,         min_count > 1 ? 20 : 0, min_count,
                               random.Int(0, 2), random.Int(0, 1),       random.Int(0, 1)};
    Vector state(cpu::KeyMap::WordsFor(spec));
    const bool damaged = round % 2;
    for (int step = 0; step < 40; ++step) {
      if (damaged) state[random.Int(8, state.size() - 1)] = random.Bits() >> random.Int(0, 63);
      cpu::KeyMap map;
      CHECK_OK(map.Open(spec, Of(state)));
      Vector keys = SomeKeys(capacity + 1, capacity, random), rows = keys, fresh = keys;
      const Vector before = state;
      int64_t count;
      if (!map.Admit(Of(keys), Of(rows), Of(fresh), &count, {}).ok()) {
        CHECK(damaged || state == before);
      } else if (!damaged) {
        std::map<int64_t, int64_t> owners;
        for (size_t j = 0; j < keys.size(); ++j) {
          CHECK(rows[j] >= (min_count > 1 ? -1 : 0) && rows[j] < capacity, rows[j]);
          CHECK(rows[j] < 0 || owners.emplace(rows[j], keys[j]).first->second == keys[j]);
        }
        map.Find(Of(keys), Of(fresh), {});
        CHECK(fresh == rows);
      }
      if (random.OneIn(4)) {
        map.Remove(Of(keys), random.Int(-1, 3));
        map.Find(Of(keys), Of(fresh), {});
        CHECK(damaged || fresh == Vector(keys.size(), -1));
      }
      map.TakeRenewed(Of(rows), random.OneIn(2));
    }
  }
}

}  // namespace
}  // namespace tso::test
