// Offsets beyond 32 bits, in a parent that is address space with only a few pages behind it.
#include <sys/mman.h>

#include "tests/native/check.h"
#include "tests/native/problem.h"
#include "tests/native/simulated_device.h"
#include "tf_sparse_ops/cpu/cpu.h"

namespace tso::test {
namespace {

template <typename Update, typename Copy>
void CheckFarRows(Update update, Copy copy) {
  constexpr int64_t kWidth = 16, kRows = (1 << 28) + 8, kBytes = kRows * kWidth * sizeof(Half);
  void* const memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(memory != MAP_FAILED);
  int32_t ids[] = {kRows - 1, 7, (1 << 27) + 3};  // In 32 bits the first would wrap to row 7.
  Array values(DType::kHalf, 3 * kWidth), read = values;
  for (int64_t i = 0; i < values.count(); ++i) values.Set(i, i + 1);

  UpdateJob job;
  Shape shape;
  CHECK_OK(ResolveRegion({kRows, kWidth}, Gather({}, 0, {0, 0, 0}).spec, &job.region, &shape));
  job.indices = {ids, DType::kInt32};
  job.var = {memory, DType::kHalf};
  job.grad = values.buffer();
  CHECK_OK(copy(CopyJob{job.region, job.indices, job.var, job.grad, true}));
  CHECK_OK(update(job));
  CHECK_OK(copy(CopyJob{job.region, job.indices, job.var, read.buffer()}));
  for (int64_t i = 0; i < values.count(); ++i) {
    CHECK(job.var.Get(ids[i / kWidth] * kWidth + i % kWidth) == 2 * (i + 1), i);
    CHECK(read.Get(i) == 2 * (i + 1), i);
  }
  munmap(memory, kBytes);
}

TEST(offsets, are_64_bit_on_the_cpu) {
  CheckFarRows([](const UpdateJob& job) { return cpu::Update({job}, {}); },
               [](const CopyJob& job) { return cpu::Copy(job, {}); });
}

TEST(offsets, are_64_bit_on_the_grid) {
  CheckFarRows([](const UpdateJob& job) { return SimulatedDevice(1).Update({job}); },
               [](const CopyJob& job) { return SimulatedDevice(1).Copy(job); });
}

}  // namespace
}  // namespace tso::test
