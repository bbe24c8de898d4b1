#include "tf_sparse_ops/cpu/norm.h"

#include <numeric>

#include "tf_sparse_ops/cpu/gradient.h"

namespace tso::cpu {
namespace {

constexpr int64_t kBlock = 256;
constexpr int64_t kEntriesPerPiece = 16384;  // Fixed, so that the order of the sum is too.

template <typename Real>
Status Run(const UpdateJob& job, const Entries& entries, const Threads& threads) {
  SummedGradient<Real> gradient(job, entries);
  TSO_RETURN_IF_ERROR(gradient.SumTiles(threads));
  const int64_t width = job.region.inner.count;
  const Real* const weights = job.bags.weights.As<Real>();
  const auto squares = gradient.staging().sum_squares;

  // An id that comes once has the norm of its bag's row, times its weight.
  Scratch<Real> of_bags;
  TSO_RETURN_IF_ERROR(of_bags.Allocate(job.bags.count));
  for (int64_t bag = 0; bag < job.bags.count; ++bag) {
    of_bags.get()[bag] = squares(job.grad.As<Real>() + bag * width, width);
  }

  std::vector<double> totals(CeilDiv(entries.count, kEntriesPerPiece));
  threads.For(entries.count, kEntriesPerPiece, [&](int64_t begin, int64_t end) {
    alignas(64) Real block[kBlock];
    double total = 0;
    // No branch could predict which ids repeat. So they are first sorted out, without one.
    uint16_t single[kEntriesPerPiece], repeated[kEntriesPerPiece];
    int64_t singles = 0, repeats = 0;
    for (int64_t j = begin; j < end && entries.Key(j) < job.region.keyed.count; ++j) {
      const bool is_first = entries.IsFirst(j), is_last = entries.IsLast(j);
      single[singles] = repeated[repeats] = j - begin;
      singles += is_first & is_last;
      repeats += is_first & !is_last;
    }
    for (int64_t k = 0; k < singles; ++k) {
      const int64_t j = begin + single[k];
      const double weight = weights ? weights[entries.Position(j)] : 1;
      total += weight * weight * of_bags.get()[entries.GradientRow(j)];
    }
    for (int64_t k = 0; k < repeats; ++k) {
      for (int64_t i = 0; i < width; i += kBlock) {
        gradient.Sum(0, begin + repeated[k], i, Min(kBlock, width - i), block);
        total += squares(block, Min(kBlock, width - i));
      }
    }
    totals[begin / kEntriesPerPiece] = total;
  });
  job.norm.Set(0, std::accumulate(totals.begin(), totals.end(), 0.0));
  return {};
}

}  // namespace

Status WriteNorm(const UpdateJob& job, const Entries& entries, const Threads& threads) {
  return (job.grad.dtype == DType::kDouble ? Run<double> : Run<float>)(job, entries, threads);
}

}  // namespace tso::cpu
