#include "tests/native/options.h"

#include <algorithm>

#include "tests/native/check.h"

namespace tso::test {
namespace {

constexpr RuleId kSomeRules[] = {RuleId::kAdam, RuleId::kRowwiseAdagrad,
                                 RuleId::kPartialRowwiseAdam, RuleId::kExactAdam};
constexpr int64_t kRows = 40;

// Ids below kRows, of which a few are out of range, and with `frequent` most are the same.
std::vector<int64_t> SomeIds(int64_t count, bool frequent, Random& random) {
  std::vector<int64_t> ids(count);
  for (int64_t& id : ids) id = frequent && !random.OneIn(5) ? 7 : random.Int(-1, kRows);
  return ids;
}

Problem OnRows(RuleId rule, DTypes dtypes, Random& random) {
  const bool frequent = random.OneIn(4);
  const int64_t width = random.Pick({1, 5, 8, 64, 264}), ids = frequent ? 150 : random.Int(1, 60);
  current_case = Join(InfoOf(rule).name, " dtype ", int(dtypes.var), " ", ids, " x ", width);
  return {rule, Gather({kRows, width}, 0, SomeIds(ids, frequent, random)), dtypes, true, random};
}

// Calls `visit` on a few problems for each rule and each combination of dtypes.
void ForEachOnRows(Random& random, const std::function<void(Problem&)>& visit) {
  for (RuleId rule : kSomeRules) {
    for (const DTypes& dtypes : AllDTypes()) {
      for (int round = 0; round < 3; ++round) {
        Problem problem = OnRows(rule, dtypes, random);
        visit(problem);
      }
    }
  }
}

// Some of the bags are empty.
Array SomeSplits(int64_t ids, Random& random) {
  std::vector<int64_t> ends = {0, ids};
  for (int64_t more = random.Int(0, ids); more > 0; --more) ends.push_back(random.Int(0, ids));
  std::sort(ends.begin(), ends.end());
  Array splits(random.OneIn(2) ? DType::kInt32 : DType::kInt64, ends.size());
  for (size_t i = 0; i < ends.size(); ++i) splits.SetBits(i, ends[i]);
  return splits;
}

// Powers of two, so that a product is exact in any dtype.
Array SomeWeights(int64_t ids, DType table, Random& random) {
  Array weights(table == DType::kDouble ? table : DType::kFloat, random.OneIn(2) ? ids : 0);
  for (int64_t j = 0; j < weights.count(); ++j) weights.Set(j, random.Pick<double>({-2, 0, 1, 4}));
  return weights;
}

}  // namespace

void CheckBagGradients(const RunUpdates& run) {
  Random random(1);
  ForEachOnRows(random, [&](Problem& by_id) {
    const int64_t ids = by_id.indices.count(), width = by_id.geometry.parent[1];
    const Array splits = SomeSplits(ids, random);
    const Array weights = SomeWeights(ids, by_id.var.dtype(), random);
    Array rows(by_id.grad.dtype(), (splits.count() - 1) * width);
    for (int64_t i = 0; i < rows.count(); ++i) rows.Set(i, random.Real(-0.2, 0.2));
    for (int64_t bag = 0; bag + 1 < splits.count(); ++bag) {
      for (int64_t i = splits.Get(bag) * width; i < splits.Get(bag + 1) * width; ++i) {
        const double weight = weights.count() ? weights.Get(i / width) : 1;
        by_id.grad.Set(i, weight * rows.Get(bag * width + i % width));
      }
    }
    Problem by_bag = by_id;
    UpdateJob job = by_bag.Update();
    job.grad = rows.buffer();
    job.bags = {splits.buffer(), weights.buffer(), splits.count() - 1};
    CHECK_OK(run({job}));
    CHECK_OK(run({by_id.Update()}));
    CheckSameBits(by_id, by_bag);
  });
}

void CheckWholeGradients(const RunUpdates& run) {
  Random random(5);
  ForEachOnRows(random, [&](Problem& by_id) {
    const int64_t ids = by_id.indices.count(), width = by_id.geometry.parent[1];
    const Array weights = SomeWeights(ids, by_id.var.dtype(), random);
    Array whole(by_id.grad.dtype(), by_id.var.count());
    for (int64_t i = 0; i < whole.count(); ++i) whole.Set(i, random.Real(-0.2, 0.2));
    for (int64_t i = 0; i < ids * width; ++i) {
      const double id = by_id.indices.Get(i / width);
      const double weight = weights.count() ? weights.Get(i / width) : 1;
      if (id < 0 || id >= by_id.geometry.parent[0]) continue;
      by_id.grad.Set(i, weight * whole.Get(id * width + i % width));
    }
    Problem in_place = by_id;
    Array left = whole;
    for (int64_t id : by_id.geometry.ids) {
      for (int64_t i = 0; id >= 0 && id < kRows && i < width; ++i) left.Set(id * width + i, 0);
    }
    UpdateJob job = in_place.Update();
    job.grad = whole.buffer();
    job.grad_like_parent = true;
    job.bags.weights = weights.buffer();
    CHECK_OK(run({job}));
    CHECK_OK(run({by_id.Update()}));
    CheckSameBits(by_id, in_place);
    CHECK(whole.bytes() == left.bytes());
  });
}

void CheckSlotIndices(const RunUpdates& run) {
  Random random(2);
  ForEachOnRows(random, [&](Problem& like_parent) {
    Problem selected = like_parent;
    UpdateJob job = selected.Update();
    job.slots_like_parent = false;
    job.slot_indices = job.indices;
    job.slot_rows = kRows;
    CHECK_OK(run({job}));
    CHECK_OK(run({like_parent.Update()}));
    CheckSameBits(like_parent, selected);
  });
}

void CheckOneIdOnSomeColumns(const RunUpdates& run) {
  Random random(6);
  Geometry columns = Gather({kRows, 8}, 0, {3});
  columns.spec.begin = {0, 0}, columns.spec.end = {kRows, 6}, columns.spec.strides = {1, 1};
  const DTypes floats{DType::kFloat, DType::kFloat, DType::kFloat};
  for (bool in_bags : {false, true}) {
    Problem plain(RuleId::kAdam, columns, floats, false, random), other = plain;
    // The gradient or the slots become the second of two rows of six.
    const auto as_second_row = [](const Array& row) {
      Array rows(row.dtype(), 12);
      for (int64_t i = 0; i < 12; ++i) rows.Set(i, row.Get(i % 6));
      return rows;
    };
    const Array grad = as_second_row(plain.grad);
    const Array m = as_second_row(plain.slots[0]), v = as_second_row(plain.slots[1]);
    int64_t splits[] = {0, 0, 1}, row = 1;
    UpdateJob job = other.Update();
    if (in_bags) {
      job.grad = grad.buffer(), job.bags = {{splits, DType::kInt64}, {}, 2};
    } else {
      job.slots[0] = m.buffer(), job.slots[1] = v.buffer();
      job.slot_indices = {&row, DType::kInt64}, job.slot_rows = 2;
    }
    CHECK_OK(run({job}));
    CHECK_OK(run({plain.Update()}));
    for (int64_t i = 0; i < kRows * 8; ++i) CHECK(other.var.Get(i) == plain.var.Get(i), i);
  }
}

void CheckStochasticRounding(const RunUpdates& run) {
  Random random(3);
  std::vector<int64_t> ids(400);
  for (size_t j = 0; j < ids.size(); ++j) ids[j] = j;
  for (const auto& [dtype, ulp] : {std::pair{DType::kHalf, 0x1p-10}, {DType::kBfloat16, 0x1p-7}}) {
    for (int64_t width : {3, 64, 300}) {
      Problem p(RuleId::kAdd, Gather({400, width}, 0, ids), {dtype, dtype, DType::kFloat}, true,
                random);
      const int64_t count = p.var.count();
      for (int64_t i = 0; i < count; ++i) p.var.Set(i, 1), p.grad.Set(i, ulp / 4);
      int64_t step = 5;
      UpdateJob job = p.Update();
      job.rounding = {{&step, DType::kInt64}, 9};
      CHECK_OK(run({job}));
      double ups = 0;
      for (int64_t i = 0; i < count; ++i) {
        const float expected = RoundAtRandom(dtype, 1 + ulp / 4, job.rounding.Key(), i);
        CHECK(p.var.Get(i) == expected && (expected == 1 || expected == 1 + ulp), i);
        ups += expected > 1;
      }
      CHECK(std::fabs(ups / count - 0.25) < 2 / std::sqrt(count), ups, " of ", count);
    }
  }
}

void CheckManyJobs(const RunUpdates& run) {
  Random random(4);
  const std::vector<DTypes> dtypes = AllDTypes();
  for (int round = 0; round < 12; ++round) {
    // A step's jobs are mostly alike, and sometimes not.
    const bool alike = round % 2 == 0;
    const auto some = [&](size_t count) {
      return alike ? round / 2 % count : random.Bits() % count;
    };
    std::vector<Problem> together;
    for (int64_t n = random.Pick({2, 9, 40}); n > 0; --n) {
      const RuleId rule = kSomeRules[some(4)];
      const DTypes types = dtypes[some(dtypes.size())];
      const Kind kind = Kind(random.Int(0, int(Kind::kCount) - 1));
      together.push_back(random.OneIn(3)
                             ? Problem(rule, MakeGeometry(kind, random), types, true, random)
                             : OnRows(rule, types, random));
      if (together.back().HasAmbiguousSlots()) together.pop_back();
    }
    std::vector<Problem> apart = together;
    std::vector<UpdateJob> jobs;
    for (size_t n = 0; n < together.size() + 3; ++n) {
      const size_t which = n < together.size() ? n : random.Bits() % together.size();
      jobs.push_back(together[which].Update());
      CHECK_OK(run({apart[which].Update()}));
    }
    CHECK_OK(run(jobs));
    for (size_t n = 0; n < together.size(); ++n) {
      current_case = Join("round ", round, " job ", n, " ", together[n].geometry.Describe());
      CheckSameBits(apart[n], together[n]);
    }
  }
}

void CheckPooling(const RunPool& run) {
  Random random(5);
  for (const DTypes& dtypes : AllDTypes()) {
    for (int round = 0; round < 10; ++round) {
      const Problem p = OnRows(RuleId::kAdd, dtypes, random);
      const int64_t ids = p.indices.count(), width = p.geometry.parent[1];
      const Array splits = SomeSplits(ids, random), weights = SomeWeights(ids, dtypes.var, random);
      const int64_t bags = splits.count() - 1;
      const DType pooled = round % 2 ? dtypes.var : weights.dtype();
      const Array sums(pooled, bags * width), dots(weights.dtype(), ids);
      BagJob job{p.var.buffer(),
                 p.indices.buffer(),
                 kRows,
                 width,
                 ids,
                 {splits.buffer(), weights.buffer(), bags},
                 true,
                 sums.buffer(),
                 {}};
      CHECK_OK(run(job));
      job.dots = dots.buffer();
      CHECK_OK(run(job));
      const double slack = dtypes.var == DType::kDouble ? 1e-12 : 1e-4;
      const auto element = [&](int64_t j, int64_t i) {
        const int64_t id = p.geometry.ids[j];
        return id < 0 || id >= kRows ? 0 : p.var.Get(id * width + i);
      };
      for (int64_t bag = 0; bag < bags; ++bag) {
        std::vector<double> sum(width);
        for (int64_t j = splits.Get(bag); j < splits.Get(bag + 1); ++j) {
          double dot = 0, size = 1;
          for (int64_t i = 0; i < width; ++i) {
            sum[i] += (weights.count() ? weights.Get(j) : 1) * element(j, i);
            dot += element(j, i) * sums.Get(bag * width + i);
            size += std::fabs(sums.Get(bag * width + i));
          }
          CHECK(std::fabs(dots.Get(j) - dot) <= slack * size, j, ": ", dots.Get(j), ", not ", dot);
        }
        for (int64_t i = 0; i < width; ++i) {
          const double rounding = SizeOf(pooled) == 2 ? std::fabs(sum[i]) * 0x1p-8 : 0;
          CHECK(std::fabs(sums.Get(bag * width + i) - sum[i]) <= rounding + slack * 10, bag);
        }
      }
    }
  }
}

}  // namespace tso::test
