// How much the real CUDA layer, with CUB's sort, puts on its stream. No memory is touched.
#include <algorithm>
#include <cstdio>
#include <utility>

#include "tests/launches/runtime.h"
#include "tests/native/check.h"
#include "tf_sparse_ops/core/region_spec.h"
#include "tf_sparse_ops/cuda/cuda.h"

namespace tso::test {
namespace {

class Addresses : public cuda::Stream {
 public:
  void* Handle() override { return this; }
  void* Allocate(size_t bytes) override {
    return reinterpret_cast<void*>(next_ += CeilDiv(bytes + 1, 256) * 256);
  }
  Buffer Array(DType dtype = DType::kFloat) { return {Allocate(1), dtype}; }

 private:
  uintptr_t next_ = 0;
} stream;

// The tables differ in their rows, width and number of ids.
std::vector<UpdateJob> Tables(RuleId rule, int count, int64_t rows, int64_t ids, bool in_bags) {
  std::vector<UpdateJob> jobs(count);
  const Buffer scalar = stream.Array();
  for (int t = 0; t < count; ++t) {
    UpdateJob& job = jobs[t];
    RegionSpec spec;
    spec.index_axes = {0};
    spec.indices_shape = {ids - t};
    spec.by_rows = InfoOf(rule).by_rows;
    Shape shape;
    CHECK_OK(ResolveRegion({rows + t, 64 - 4 * (t % 3)}, spec, &job.region, &shape));
    job.rule = rule;
    job.slots_like_parent = true;
    job.indices = stream.Array(DType::kInt64);
    for (Buffer* array : {&job.var, &job.grad}) *array = stream.Array();
    for (int s = 0; s < InfoOf(rule).slots; ++s) job.slots[s] = stream.Array();
    if (spec.by_rows) job.row_slot = stream.Array();
    if (in_bags) job.bags = {stream.Array(DType::kInt64), {}, 2048};
    std::fill_n(job.arguments.scalars, InfoOf(rule).scalars, scalar);
  }
  return jobs;
}

// Those of a collection, whose tables differ in their dtype, sizes, combiner and kind of bags.
std::vector<LookupJob> Lookups(int count) {
  std::vector<LookupJob> jobs(count);
  for (int t = 0; t < count; ++t) {
    LookupJob& job = jobs[t];
    BagJob& sum = job.sum;
    sum.table = stream.Array(t % 4 ? DType::kFloat : DType::kBfloat16);
    job.limit = sum.rows = 100'000 + t;
    sum.width = 64 - t % 3;
    job.given.count = sum.bags.count = 2048;
    job.length = 1 + t % 20;
    sum.ids = 2048 * job.length;
    for (Buffer* array : {&job.ids, &sum.indices, &sum.bags.splits})
      *array = stream.Array(DType::kInt64);
    sum.pooled = stream.Array();
    if (t % 2) job.combiner = Combiner::kMean, sum.factors = stream.Array();
    if (t % 5 == 0) job.given.splits = stream.Array(DType::kInt64);
  }
  return jobs;
}

int Named(const char* part) {
  return std::count_if(recorded.begin(), recorded.end(), [&](const StreamOperation& operation) {
    return operation.name.find(part) != std::string::npos;
  });
}

size_t Count(const char* what, const std::vector<UpdateJob>& jobs,
             const std::vector<LookupJob>& lookups = {}) {
  recorded.clear();
  CHECK_OK(cuda::LookUp(lookups, stream));
  CHECK_OK(cuda::Update(jobs, stream));
  std::printf("  %s: %zu stream operations\n", what, recorded.size());
  CHECK(Named("wait") == 0);
  for (const StreamOperation& operation : recorded) CHECK(operation.stream == &stream);
  return recorded.size();
}

TEST(launches, many_tables_share_one_sort_and_their_launches) {
  CHECK(Count("Adam, 26 x 40,000 ids", Tables(RuleId::kAdam, 26, 100'000, 40'000, false)) <= 20);
  CHECK(Named("Histogram") == 1);
  CHECK(Count("The same in bags", Tables(RuleId::kAdam, 26, 100'000, 40'000, true)) <= 20);
  CHECK(Count("Row-wise", Tables(RuleId::kRowwiseAdagrad, 26, 100'000, 40'000, true)) <= 20);
  CHECK(Count("Adam, 1,000,000 rows", Tables(RuleId::kAdam, 26, 1'000'000, 40'000, false)) <= 20);
}

TEST(launches, a_small_batch_is_sorted_by_one_kernel) {
  CHECK(Count("Adam, 26 x 2,048 ids", Tables(RuleId::kAdam, 26, 100'000, 2048, false)) <= 8);
  CHECK(Named("Radix") == 0);
  CHECK(Count("Adam, 30 ids", Tables(RuleId::kAdam, 1, 100'000, 30, false)) <= 5);
}

TEST(launches, a_collection_takes_three_and_its_whole_step_thirty) {
  for (int count : {1, 26, 200})
    CHECK(Count(Join(count, " lookups").c_str(), {}, Lookups(count)) <= 3);
  for (RuleId rule : {RuleId::kAdam, RuleId::kRowwiseAdagrad}) {
    const std::string what = Join("200 lookups, and ", InfoOf(rule).name, " on their bags");
    CHECK(Count(what.c_str(), Tables(rule, 200, 100'000, 40'000, true), Lookups(200)) <= 30);
  }
}

TEST(launches, an_old_driver_gets_short_arguments) {
  const int newer = std::exchange(driver_version, 12000);
  CHECK(Count("200 lookups, driver 525", {}, Lookups(200)) > 3);
  CHECK(Named("32764") == 0);
  driver_version = newer;
  Count("200 lookups", {}, Lookups(200));
  CHECK(Named("32764") == 1);
}

TEST(launches, a_wait_is_seen) {
  recorded.clear();
  CHECK_OK(cuda::CopyToHost(nullptr, nullptr, 8, stream));
  CHECK(Named("wait") == 2);
}

}  // namespace
}  // namespace tso::test
