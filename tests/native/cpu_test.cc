// The CPU back end against the naive reference.
#include "tf_sparse_ops/cpu/cpu.h"

#include <cstdio>

#include "tests/native/check.h"
#include "tests/native/lookups.h"
#include "tests/native/options.h"
#include "tests/native/reference.h"
#include "tf_sparse_ops/cpu/row_hashes.h"

namespace tso::test {
namespace {

// A hash of results, which run.sh compares among instruction sets and builds.
class Digest {
 public:
  void Add(const Problem& problem) {
    for (const auto& [name, array] : problem.Arrays()) {
      for (unsigned char byte : array->bytes()) hash_ = (hash_ ^ byte) * 0x100000001b3;
    }
  }
  void Print(const char* name) const {
    std::printf("digest %s %llx\n", name, static_cast<unsigned long long>(hash_));
  }

 private:
  uint64_t hash_ = 0xcbf29ce484222325;
};

void CheckRefused(const Status& status, const char* words) {
  CHECK(status.code == Status::kInvalidArgument);
  CHECK(status.message.find(words) != std::string::npos, status.message);
}

void RunAndCheck(Problem& problem, Digest& digest) {
  const Problem before = problem;
  UpdateJob job = problem.Update();
  job.skip_bad_ids = false;
  if (problem.selection.has_bad_id) {
    CheckRefused(cpu::Update({job}, {}), "indices[");
    CheckSameBits(before, problem);
    job.skip_bad_ids = true;
  }
  if (problem.HasAmbiguousSlots()) {
    CheckRefused(cpu::Update({job}, {}), "repeats");
    return CheckSameBits(before, problem);
  }
  CHECK_OK(cpu::Update({job}, {}));
  CheckUpdate(before, problem);
  digest.Add(problem);
}

TEST(cpu, every_rule_matches_float64) {
  Digest digest;
  for (const RuleInfo& rule : kRules) {
    ForEachSmallProblem(rule.id, [&](Problem& problem) { RunAndCheck(problem, digest); });
  }
  digest.Print("small");
}

// The loop over rows is compiled for each rule, and apart for the usual width and dtypes.
TEST(cpu, every_rule_on_rows_matches_float64) {
  Digest digest;
  Random random(7);
  std::vector<int64_t> ids(40, 5);  // Enough for a tile.
  ids.insert(ids.end(), {8, 0, 3, -1, 3, 7, 9, 7, 7});
  for (const RuleInfo& rule : kRules) {
    for (const DTypes& dtypes : AllDTypes()) {
      for (int64_t width : {64, 24}) {
        for (int previews = 0; previews <= rule.by_rows; ++previews) {
          current_case = Join(rule.name, " dtype ", int(dtypes.var), " width ", width);
          Problem problem(rule.id, Gather({9, width}, 0, ids), dtypes, true, random);
          if (previews) problem.AskForPreview(random);
          RunAndCheck(problem, digest);
        }
      }
    }
  }
  digest.Print("rows");
}

TEST(cpu, large_regions_match_float64) {
  Digest digest;
  ForEachLargeProblem([&](Problem& problem) { RunAndCheck(problem, digest); });
  digest.Print("large");
}

TEST(cpu, copies_keep_bits) {
  ForEachCopy([](Problem& before) {
    for (const auto& [to_parent, sign] : kCopyKinds) {
      Problem after = before;
      CopyJob job = after.Copy(to_parent, sign);
      job.skip_bad_ids = false;
      if (before.selection.has_bad_id) {
        CheckRefused(cpu::Copy(job, {}), "indices[");
        CheckSameBits(before, after);
        job.skip_bad_ids = true;
      }
      CHECK_OK(cpu::Copy(job, {}));
      CheckCopy(before, after, to_parent, sign);
    }
  });
}

Status Update(const std::vector<UpdateJob>& jobs) { return cpu::Update(jobs, {}); }

TEST(cpu, gradients_of_bags) { CheckBagGradients(Update); }

TEST(cpu, gradients_like_the_parent) { CheckWholeGradients(Update); }
TEST(cpu, slot_indices) { CheckSlotIndices(Update); }
TEST(cpu, one_id_on_some_columns) { CheckOneIdOnSomeColumns(Update); }
TEST(cpu, stochastic_rounding) { CheckStochasticRounding(Update); }
TEST(cpu, many_jobs) { CheckManyJobs(Update); }
TEST(cpu, norms_and_clipping) { CheckNormsAndClipping(Update); }
TEST(cpu, lookups) {
  int64_t failed;
  CheckLookups([&](const auto& jobs) { return cpu::LookUp(jobs, {}, &failed); });
}
TEST(cpu, hashes) {
  CheckHashes([](const HashJob& job) { return cpu::HashRows(job, {}); });
}
TEST(cpu, routing) { CheckRouting(); }
TEST(cpu, pooling) {
  CheckPooling([](const BagJob& job) { return cpu::Pool(job, {}); });
}

TEST(cpu, many_distinct_columns_match_float64) {
  Random random(2);
  Digest digest;
  for (const DTypes& dtypes : AllDTypes()) {
    std::vector<int64_t> ids(random.Pick({8, 64, 150}));
    for (size_t j = 0; j < ids.size(); ++j) ids[j] = 2 * j + 1;
    random.Shuffle(ids);
    Problem problem(RuleId::kAdam, Gather({3, 2, 300}, 2, ids), dtypes, false, random);
    RunAndCheck(problem, digest);
  }
  digest.Print("columns");
}

TEST(cpu, a_bad_id_in_the_last_job_stops_the_first) {
  Random random(3);
  Problem good(RuleId::kAdam, Gather({4, 8}, 0, {1, 2}), AllDTypes()[0], true, random);
  Problem bad(RuleId::kAdam, Gather({4, 8}, 0, {1, 4}), AllDTypes()[0], true, random);
  const Problem before = good;
  UpdateJob last = bad.Update();
  last.skip_bad_ids = false;
  CheckRefused(Update({good.Update(), last}), "indices[1] = 4");
  CheckSameBits(before, good);
}

TEST(cpu, first_bad_id_is_named_even_in_an_empty_region) {
  Random random(1);
  for (int64_t width : {0, 3}) {
    Problem problem = MakeCopy(Gather({4, width}, 0, {1, 4, -1}), DType::kFloat, random);
    UpdateJob job = problem.Update();
    job.skip_bad_ids = false;
    CheckRefused(cpu::Update({job}, {}), "indices[1] = 4 is not in [0, 4).");
  }
}

}  // namespace
}  // namespace tso::test
