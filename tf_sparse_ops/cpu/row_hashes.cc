#include "tf_sparse_ops/cpu/row_hashes.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "tf_sparse_ops/core/platform.h"
#include "tf_sparse_ops/cpu/isa.h"

namespace tso::cpu {
namespace {

constexpr int64_t kBytesPerPiece = 1 << 20;
constexpr int64_t kFewestRowsPerPiece = 16;  // They share the work of computing the factors.
constexpr int64_t kWordsAtATime = 1024;

// Adds the words from `first` on, each times its factor, to the hashes of some rows.
template <typename Word>
TSO_HOST_DEVICE void AddWords(const HashJob& job, int64_t begin, int64_t end, int64_t first) {
  const int64_t count = Min<int64_t>(kWordsAtATime, job.row_bytes / sizeof(Word) - first);
  // The halves of a factor are kept apart, since AVX2 has no product of 64-bit numbers.
  uint32_t low[kWordsAtATime], high[kWordsAtATime];
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t factor = HashJob::Factor(first + i);
    low[i] = factor;
    high[i] = factor >> 32;
  }
  for (int64_t row = begin; row < end; ++row) {
    const char* const bytes =
        static_cast<const char*>(job.data) + row * job.row_bytes + first * sizeof(Word);
    uint64_t low_sum = 0;
    uint32_t high_sum = 0;
    for (int64_t i = 0; i < count; ++i) {
      Word word;
      std::memcpy(&word, bytes + i * sizeof(Word), sizeof(Word));
      low_sum += uint64_t{word} * low[i];
      high_sum += uint32_t{word} * high[i];
    }
    job.hashes[row] += low_sum + (uint64_t{high_sum} << 32);
  }
}

template <typename Word>
TSO_HOST_DEVICE uint64_t HashSome(const HashJob& given, int64_t begin, int64_t end) {
  const HashJob job = given;
  std::fill(job.hashes + begin, job.hashes + end, 0);
  const int64_t words = job.row_bytes / sizeof(Word);
  for (int64_t first = 0; first < words; first += kWordsAtATime) {
    AddWords<Word>(job, begin, end, first);
  }
  uint64_t digest = 0;
  for (int64_t row = begin; row < end; ++row) digest += job.Term(row);
  return digest;
}

}  // namespace

Status HashRows(const HashJob& job, const Threads& threads) {
  const auto work = job.word_bytes == 1   ? PerIsa<HashSome<uint8_t>>::Pick()
                    : job.word_bytes == 2 ? PerIsa<HashSome<uint16_t>>::Pick()
                                          : PerIsa<HashSome<uint32_t>>::Pick();
  const int64_t grain = Max(kFewestRowsPerPiece, kBytesPerPiece / Max<int64_t>(job.row_bytes, 8));
  std::atomic<uint64_t> digest = 0;
  threads.For(job.rows, grain,
              [&](int64_t begin, int64_t end) { digest += work(job, begin, end); });
  *job.digest = digest;
  return {};
}

}  // namespace tso::cpu
