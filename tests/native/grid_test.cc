// The GPU's pipeline and bodies, on a simulated grid, against the CPU back end.
#include "tests/native/check.h"
#include "tests/native/lookups.h"
#include "tests/native/options.h"
#include "tests/native/reference.h"
#include "tests/native/simulated_device.h"
#include "tf_sparse_ops/cpu/cpu.h"

namespace tso::test {
namespace {

void RunAndCheck(const Problem& before, Random& seeds) {
  Problem on_grid = before, on_cpu = before;
  CHECK_OK(SimulatedDevice(seeds.Bits()).Update({on_grid.Update()}));
  // The CPU refuses ambiguous slots, and adds a row's squares in another order.
  if (before.HasAmbiguousSlots() || InfoOf(before.rule).row_state == RowState::kSquares) {
    CheckUpdate(before, on_grid);
    Problem again = before;
    CHECK_OK(SimulatedDevice(seeds.Bits()).Update({again.Update()}));
    return CheckSameBits(on_grid, again);
  }
  CHECK_OK(cpu::Update({on_cpu.Update()}, {}));
  CheckSameBits(on_cpu, on_grid);
}

TEST(grid, every_rule_matches_the_cpu) {
  Random seeds(1);
  for (const RuleInfo& rule : kRules) {
    ForEachSmallProblem(rule.id, [&](Problem& problem) { RunAndCheck(problem, seeds); });
  }
}

TEST(grid, large_regions_match_the_cpu) {
  Random seeds(2);
  ForEachLargeProblem([&](Problem& problem) { RunAndCheck(problem, seeds); });
}

TEST(grid, copies_match_the_cpu) {
  Random seeds(3);
  ForEachCopy([&](Problem& before) {
    for (const auto& [to_parent, sign] : kCopyKinds) {
      Problem on_grid = before, on_cpu = before;
      CHECK_OK(SimulatedDevice(seeds.Bits()).Copy(on_grid.Copy(to_parent, sign)));
      CHECK_OK(cpu::Copy(on_cpu.Copy(to_parent, sign), {}));
      CheckSameBits(on_cpu, on_grid);
    }
  });
}

Status Update(const std::vector<UpdateJob>& jobs) {
  static Random seeds(7);
  return SimulatedDevice(seeds.Bits()).Update(jobs);
}

TEST(grid, gradients_of_bags) { CheckBagGradients(Update); }

TEST(grid, gradients_like_the_parent) { CheckWholeGradients(Update); }
TEST(grid, slot_indices) { CheckSlotIndices(Update); }
TEST(grid, one_id_on_some_columns) { CheckOneIdOnSomeColumns(Update); }
TEST(grid, stochastic_rounding) { CheckStochasticRounding(Update); }
TEST(grid, many_jobs) { CheckManyJobs(Update); }
TEST(grid, norms_and_clipping) { CheckNormsAndClipping(Update); }
TEST(grid, lookups) {
  Random seeds(9);
  CheckLookups([&](const auto& jobs) { return SimulatedDevice(seeds.Bits()).LookUp(jobs); });
}
TEST(grid, hashes) {
  Random seeds(10);
  CheckHashes([&](const HashJob& job) { return SimulatedDevice(seeds.Bits()).HashRows(job); });
}
TEST(grid, pooling) {
  Random seeds(8);
  CheckPooling([&](const BagJob& job) { return SimulatedDevice(seeds.Bits()).Pool(job); });
}

TEST(grid, aligned_rows_move_16_bytes_per_item) {
  Random random(4);
  for (const DTypes& dtypes : AllDTypes()) {
    Problem problem(RuleId::kAdd, Gather({9, 32}, 0, {7, 2, 4}), dtypes, true, random);
    problem.var = Array(dtypes.var, 9 * 32);
    problem.grad = Array(dtypes.grad, 3 * 32);
    const int64_t packs = 3 * 32 * SizeOf(dtypes.var) / 16;
    SimulatedDevice device(1);
    CHECK_OK(device.Update({problem.Update()}));
    CHECK(device.last_items() == packs, device.last_items());
    if (dtypes.grad != dtypes.var) continue;
    CHECK_OK(device.Copy(problem.Copy(false)));
    CHECK(device.last_items() == packs, device.last_items());
  }
}

TEST(grid, a_frequent_id_is_summed_at_every_tile_level) {
  Random random(5);
  const Geometry geometry = Gather({3, 1}, 0, std::vector<int64_t>(2 * 32768 + 1057, 1));
  Problem problem(RuleId::kAdd, geometry, {DType::kFloat, DType::kFloat, DType::kFloat}, true,
                  random);
  for (int64_t i = 0; i < problem.grad.count(); ++i) problem.grad.Set(i, i % 7);
  problem.var.Set(1, 0);
  SimulatedDevice device(1);
  CHECK_OK(device.Update({problem.Update()}));
  double sum = 0;
  for (int64_t i = 0; i < problem.grad.count(); ++i) sum += i % 7;
  CHECK(problem.var.Get(1) == sum, problem.var.Get(1));
  CHECK(device.launches() == 4 + 3, device.launches());  // The usual four, and three levels.
}

TEST(grid, long_lists_of_several_jobs_share_one_sort) {
  Random random(9);
  std::vector<Problem> on_grid;
  for (int64_t count : {2500, 1, 3, 2100}) {
    std::vector<int64_t> ids(count);
    for (int64_t& id : ids) id = random.OneIn(2) ? 2 : random.Int(-1, 30);
    on_grid.emplace_back(RuleId::kAdam, Gather({30, 3}, 0, ids), AllDTypes()[0], true, random);
  }
  std::vector<Problem> on_cpu = on_grid;
  std::vector<UpdateJob> jobs;
  for (Problem& problem : on_grid) jobs.push_back(problem.Update());
  SimulatedDevice device(1);
  CHECK_OK(device.Update(jobs));
  CHECK(device.launches() == 4 + 2, device.launches());
  for (size_t n = 0; n < jobs.size(); ++n) {
    CHECK_OK(cpu::Update({on_cpu[n].Update()}, {}));
    CheckSameBits(on_cpu[n], on_grid[n]);
  }
}

TEST(grid, running_out_of_memory_changes_nothing) {
  Random random(6);
  for (RuleId rule : {RuleId::kAdam, RuleId::kRowwiseAdagrad, RuleId::kAdamCatchUp}) {
    const Problem before(rule, MakeGeometry(Kind::kFrequentRow, random), AllDTypes()[0], true,
                         random);
    for (int allocations = 0;; ++allocations) {
      Problem after = before;
      const Status status = SimulatedDevice(1, allocations).Update({after.Update()});
      if (status.ok()) {
        CHECK(allocations > 3);
        CheckUpdate(before, after);
        break;
      }
      CHECK(status.code == Status::kOutOfMemory, status.message);
      CheckSameBits(before, after);
    }
  }
}

}  // namespace
}  // namespace tso::test
