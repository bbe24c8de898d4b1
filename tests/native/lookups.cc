#include "tests/native/lookups.h"

#include <algorithm>

#include "tests/native/array.h"
#include "tests/native/check.h"
#include "tests/native/random.h"
#include "tf_sparse_ops/core/lookup_spec.h"
#include "tf_sparse_ops/core/update_spec.h"
#include "tf_sparse_ops/cpu/routing.h"

namespace tso::test {
namespace {

constexpr int64_t kRows = 9;

// An array, and the same as the code under test takes it.
struct Shaped {
  Shaped() = default;
  Shaped(DType dtype, Shape shape) : data(dtype, tso::Array{{}, shape}.Count()), shape(shape) {}
  operator tso::Array() const { return {data.buffer(), shape}; }

  Array data;
  Shape shape;
};

Shaped Numbers(DType dtype, const Shape& shape, int64_t low, int64_t high, Random& random) {
  Shaped array(dtype, shape);
  for (int64_t i = 0; i < array.data.count(); ++i) {
    const int64_t number = random.Int(low, high);
    IsFloat(dtype) ? array.data.Set(i, number) : array.data.SetBits(i, number);
  }
  return array;
}

Shaped EvenSplits(int64_t bags, int64_t length) {
  Shaped splits(DType::kInt32, {bags + 1});
  for (int64_t bag = 0; bag <= bags; ++bag) splits.data.SetBits(bag, bag * length);
  return splits;
}

// Adds a lookup to `all`, and then `more`. It checks its own results once all have run together.
void CheckLookup(const RunLookups& run, Random& random, std::vector<LookupJob>& all, int more) {
  const DType dtype =
      random.Pick<DType>({DType::kFloat, DType::kHalf, DType::kInt8, DType::kDouble});
  const DType real = dtype == DType::kDouble ? dtype : DType::kFloat;
  const int64_t width = random.Pick({0, 3, 16, 32, 64, 72}), bags = random.Int(0, 40);
  const int64_t length = random.Int(0, 5), first = random.Int(0, 2), limit = kRows + 3;
  const int combiner = random.Int(0, 2);
  const bool masks = random.OneIn(2), wraps = random.OneIn(2), ragged = random.OneIn(2);
  const bool weighted = combiner == 0 && random.OneIn(2), is_int8 = dtype == DType::kInt8;
  const Shaped table = Numbers(dtype, {kRows, width}, -9, 9, random);
  const Shaped scales = Numbers(DType::kFloat, {kRows}, 1, 4, random);
  const Shaped ids =
      Numbers(random.OneIn(2) ? DType::kInt32 : DType::kInt64,
              ragged ? Shape{bags * length} : Shape{bags, length}, -limit - 1, limit, random);
  const Shaped splits = EvenSplits(bags, length),
               weights = Numbers(real, {bags * length}, -2, 2, random);
  const std::string line = Join(
      "var=0 indices=0 bad_indices_policy=IGNORE first_id=", first, " limit=", limit, " combiner=",
      combiner == 0   ? "sum"
      : combiner == 1 ? "mean"
                      : "sqrtn",
      masks ? " mask_zero=true" : "", wraps ? " from_end=true" : "", ragged ? " splits=1" : "",
      weighted ? " weights=2" : "", is_int8 ? " scales=1" : "");
  Shaped results[kLookupResults];
  const auto allocate = [&](int64_t, LookupResult result, DType type, const Shape& shape,
                            Buffer* memory) {
    *memory = (results[result] = Shaped(type, shape)).data.buffer();
    return Status{};
  };
  std::vector<LookupJob> jobs;
  CHECK_OK(BindLookups(line, {table, scales}, {ids, splits, weights}, allocate, &jobs));
  all.push_back(jobs[0]);
  if (more > 0) CheckLookup(run, random, all, more - 1);
  if (more == 0) CHECK_OK(run(all));

  current_case = line;
  for (int64_t bag = 0; bag < bags; ++bag) {
    std::vector<double> sum(width);
    double count = 0;
    for (int64_t j = bag * length; j < (bag + 1) * length; ++j) {
      const int64_t given = ids.data.Get(j), id = given < 0 && wraps ? given + limit : given;
      const bool counts = id >= 0 && id < limit && !(masks && given == 0);
      const int64_t row = counts && id >= first && id < first + kRows ? id - first : -1;
      CHECK(results[kRowsFound].data.Get(j) == row, j);
      count += counts;
      for (int64_t i = 0; row >= 0 && i < width; ++i) {
        const int64_t at = row * width + i;
        const double value = is_int8
                                 ? static_cast<int8_t>(table.data.Bits(at)) / scales.data.Get(row)
                                 : table.data.Get(at);
        sum[i] += (weighted ? weights.data.Get(j) : 1) * value;
      }
    }
    const double divisor = combiner == 0 || count == 0 ? 1
                           : combiner == 1             ? count
                                                       : std::sqrt(count);
    CHECK(results[kSplitsFound].data.Get(bag + 1) == (bag + 1) * length, bag);
    for (int64_t i = 0; i < width; ++i) {
      CHECK(std::fabs(results[kSums].data.Get(bag * width + i) - sum[i] / divisor) < 1e-4, bag);
    }
  }
}

}  // namespace

void CheckLookups(const RunLookups& run) {
  Random random(1);
  for (int round = 0; round < 100; ++round) {
    std::vector<LookupJob> all;
    CheckLookup(run, random, all, round < 4 ? 150 : round % 4);  // Records of several launches.
  }
}

void CheckHashes(const std::function<Status(const HashJob&)>& run) {
  Random random(3);
  for (int round = 0; round < 40; ++round) {
    current_case = Join("round ", round);
    const DType dtype = random.Pick<DType>({DType::kInt8, DType::kInt16, DType::kInt32});
    const int64_t width = random.Pick({0, 1, 5, 70, 1500});
    const int64_t rows = random.Pick<int64_t>({0, 3, width > 5 ? 40 : 9000});
    const Shaped table =
        Numbers(dtype, {rows, width}, 0, (int64_t{1} << 8 * SizeOf(dtype)) - 1, random);
    std::vector<uint64_t> hashes(rows, 7);
    uint64_t digest = 7, expected = 0;
    const uint64_t salt = random.Bits();
    CHECK_OK(run({table.data.buffer().data, rows, width * SizeOf(dtype), SizeOf(dtype), salt,
                  hashes.data(), &digest}));
    for (int64_t row = 0; row < rows; ++row) {
      uint64_t hash = 0;
      for (int64_t i = 0; i < width; ++i)
        hash += table.data.Bits(row * width + i) * (HashKey(i + 1) | 1);
      CHECK(hashes[row] == hash, row);
      if (width > 0) expected += HashKey(hash + HashKey(salt + row));
    }
    CHECK(digest == expected);
  }
}

void CheckRouting() {
  Random random(4);
  for (int round = 0; round < 200; ++round) {
    current_case = Join("round ", round);
    const int64_t workers = random.Int(1, 5), bags = random.Int(0, 9), length = random.Int(0, 6);
    const Shaped ids = Numbers(DType::kInt32, {bags * length}, -1, 12, random);
    std::vector<int64_t> splits(bags + 1);
    for (int64_t bag = 0; bag <= bags; ++bag) splits[bag] = bag * length;
    const cpu::Feature feature{ids.data.buffer(), bags * length,  {splits.data(), bags + 1}, 12,
                               random.OneIn(2),   random.OneIn(2)};
    cpu::Route route;
    CHECK_OK(route.Build(feature, workers));
    // Each worker answers a piece with the sum of the squares of its ids.
    std::vector<std::vector<int64_t>> answers(workers);
    for (int64_t worker = 0; worker < workers; ++worker) {
      std::vector<int64_t> message(route.Words(worker));
      CHECK(route.Write(worker, message.data()) == message.data() + message.size());
      const int64_t size = message.size(), pieces = route.Pieces(worker) + 1;
      cpu::Words whole{message.data(), size}, cut{message.data(), size - 1};
      cpu::Asked asked;
      CHECK(!asked.Read(feature.merges, pieces, &cut).ok());
      CHECK_OK(asked.Read(feature.merges, pieces, &whole));
      std::vector<int64_t> rows(asked.ids.count), ends(pieces + 1), repeats(rows.size());
      cpu::JoinAsked({asked}, feature.merges, pieces, rows.data(), ends.data(), repeats.data());
      for (int64_t piece = 0; piece < pieces; ++piece) {
        int64_t& sum = answers[worker].emplace_back();
        for (int64_t j = ends[piece]; j < ends[piece + 1]; ++j)
          sum += std::pow(rows[j] * workers + worker, 2);
      }
    }
    std::vector<int64_t> sums(bags), expected(bags);
    for (const cpu::Pick& pick : route.picks()) sums[pick.bag] += answers[pick.worker][pick.piece];
    bool has_bad_id = false;
    for (int64_t j = 0; j < bags * length; ++j) {
      const int64_t id = ids.data.Get(j);
      has_bad_id |= id < 0 || id == 12;
      if (id >= 0 && id < 12) expected[j / length] += id * id;
    }
    CHECK(sums == expected);
    CHECK(route.bad_id().has_value() == has_bad_id);
  }
}

void CheckNormsAndClipping(const RunUpdates& run) {
  Random random(2);
  for (int round = 0; round < 60; ++round) {
    current_case = Join("round ", round);
    const DType dtype = random.OneIn(3) ? DType::kDouble : DType::kFloat;
    const int64_t width = random.Pick({1, 5, 64, 300}), rows = random.Pick({2, 500});
    const int64_t bags = random.Pick({0, 3, 60}), length = random.Int(1, 4), count = bags * length;
    const Shaped grad = Numbers(dtype, {bags, width}, -3, 3, random),
                 splits = EvenSplits(bags, length);
    const Shaped ids = Numbers(DType::kInt64, {count}, -1, rows, random);
    const Shaped weights = Numbers(dtype, {random.OneIn(2) ? count : 0}, -2, 2, random);
    std::vector<double> dense(rows * width);
    for (int64_t j = 0; j < count; ++j) {
      const int64_t id = ids.data.Get(j);
      for (int64_t i = 0; id >= 0 && id < rows && i < width; ++i) {
        const double weight = weights.data.count() ? weights.data.Get(j) : 1;
        dense[id * width + i] += weight * grad.data.Get(j / length * width + i);
      }
    }
    const Shaped norms(DType::kDouble, {2}), table = Numbers(dtype, {rows, width}, 0, 0, random);
    const Shaped limit = Numbers(DType::kFloat, {}, 2, 2, random);
    std::vector<UpdateJob> jobs;
    CHECK_OK(BindNorms({rows, rows}, {grad, ids, splits, weights, grad, ids, splits, weights},
                       norms, &jobs));
    jobs.push_back(jobs[0]);
    jobs[2].norm = {}, jobs[2].var = table.data.buffer(), jobs[2].clip_value = limit.data.buffer();
    CHECK_OK(run(jobs));
    double squares = 0;
    for (size_t i = 0; i < dense.size(); ++i) {
      squares += dense[i] * dense[i];
      CHECK(table.data.Get(i) == std::clamp(dense[i], -2.0, 2.0), i);
    }
    for (int i : {0, 1}) CHECK(std::fabs(norms.data.Get(i) - squares) <= 1e-6 * squares, squares);
  }
}

}  // namespace tso::test
