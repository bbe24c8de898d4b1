// The CPU back end on several threads.
#include "tests/native/check.h"
#include "tests/native/options.h"
#include "tests/native/pool.h"
#include "tf_sparse_ops/cpu/cpu.h"

namespace tso::test {
namespace {

// Returns how many tasks went to other threads.
template <typename Run>
size_t CheckThreadCounts(const Problem& problem, Run run) {
  Problem alone = problem;
  CHECK_OK(run(alone, cpu::Threads{}));
  size_t tasks = 0;
  for (int count : {2, 7}) {
    Problem shared = problem;
    Pool pool(count);
    CHECK_OK(run(shared, pool.threads()));
    CheckSameBits(alone, shared);  // Before the helpers are joined: the call itself must wait.
    tasks += pool.tasks();
  }
  return tasks;
}

Status Update(Problem& problem, const cpu::Threads& threads) {
  return cpu::Update({problem.Update()}, threads);
}

TEST(threads, updates_give_the_same_bits) {
  ForEachLargeProblem([](Problem& problem) {
    if (!problem.HasAmbiguousSlots()) CHECK(CheckThreadCounts(problem, Update) > 0);
  });
}

TEST(threads, copies_give_the_same_bits) {
  Random random(1);
  for (const Geometry& geometry : LargeGeometries(random)) {
    current_case = geometry.Describe();
    const Problem problem = MakeCopy(geometry, DType::kFloat, random);
    for (bool to_parent : {false, true}) {
      const auto copy = [&](Problem& p, const cpu::Threads& threads) {
        return cpu::Copy(p.Copy(to_parent), threads);
      };
      CHECK(CheckThreadCounts(problem, copy) > 0);
    }
  }
}

TEST(threads, many_jobs_share_them) {
  Random random(3);
  std::vector<Problem> alone;
  for (const Geometry& geometry : LargeGeometries(random)) {
    const bool like_parent = Select(geometry).has_repeat;
    const DTypes floats{DType::kFloat, DType::kFloat, DType::kFloat};
    alone.emplace_back(RuleId::kAdam, geometry, floats, like_parent, random);
  }
  std::vector<Problem> shared = alone;
  std::vector<UpdateJob> jobs;
  for (size_t n = 0; n < 2 * alone.size(); ++n) {
    CHECK_OK(Update(alone[n % alone.size()], {}));
    jobs.push_back(shared[n % alone.size()].Update());
  }
  Pool pool(3);
  CHECK_OK(cpu::Update(jobs, pool.threads()));
  for (size_t n = 0; n < alone.size(); ++n) CheckSameBits(alone[n], shared[n]);
}

TEST(threads, pooling) {
  CheckPooling([](const BagJob& job) { return cpu::Pool(job, Pool(3).threads()); });
}

TEST(threads, a_busy_pool_does_not_block) {
  Random random(2);
  Problem alone(RuleId::kAdam, LargeGeometries(random)[0], AllDTypes()[0], true, random);
  Problem shared = alone;
  std::vector<std::function<void()>> late;
  CHECK_OK(Update(alone, {}));
  CHECK_OK(Update(shared, {4, [&](std::function<void()> task) { late.push_back(task); }}));
  CHECK(!late.empty());
  for (const auto& task : late) task();
  CheckSameBits(alone, shared);
}

}  // namespace
}  // namespace tso::test
