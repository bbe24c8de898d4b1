#include "tf_sparse_ops/cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "tf_sparse_ops/core/platform.h"

namespace tso::cpu {
namespace {

// The same bits must come out whichever thread takes a piece.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushToZero | kSubnormalsAreZero); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000, kSubnormalsAreZero = 0x40;
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Outlives the call to For if a helper starts late. Such a helper finds no piece left.
struct Loop {
  int64_t total, grain, pieces;
  const std::function<void(int64_t, int64_t)>* work;
  std::atomic<int64_t> next{0}, done{0};

  void Drain() {
    [[maybe_unused]] FlushSubnormals flush;
    for (int64_t piece; (piece = next.fetch_add(1, std::memory_order_relaxed)) < pieces;) {
      (*work)(piece* grain, std::min(total, (piece + 1) * grain));
      done.fetch_add(1, std::memory_order_release);
    }
  }
};

}  // namespace

void Threads::For(int64_t total, int64_t grain,
                  const std::function<void(int64_t, int64_t)>& work) const {
  const auto loop = std::make_shared<Loop>();
  loop->total = total;
  loop->grain = grain;
  loop->pieces = CeilDiv(total, grain);
  loop->work = &work;
  const int64_t workers = std::min<int64_t>(count, loop->pieces / 2);
  for (int64_t helper = 1; helper < workers; ++helper) schedule([loop] { loop->Drain(); });
  loop->Drain();
  while (loop->done.load(std::memory_order_acquire) < loop->pieces) std::this_thread::yield();
}

}  // namespace tso::cpu
