// Adam on rows whose ids are already sorted and distinct. It marks what the memory system allows.
#include <sys/mman.h>

#include <cmath>
#include <cstdint>
#include <cstring>

extern "C" float* Allocate(int64_t count, bool huge_pages) {
  void* data = mmap(nullptr, count * 4, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  if (huge_pages) madvise(data, count * 4, MADV_HUGEPAGE);
  return static_cast<float*>(std::memset(data, 0, count * 4));
}

extern "C" void Free(float* data, int64_t count) { munmap(data, count * 4); }

extern "C" void Adam(float* var, float* m, float* v, const int64_t* ids, const float* grad,
                     int64_t count, int64_t width, float step, float rate1, float rate2,
                     float epsilon) {
  constexpr int64_t kAhead = 8;
#pragma omp parallel for schedule(static)
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t i = 0; row + kAhead < count && i < width; i += 16) {
      const int64_t at = ids[row + kAhead] * width + i;
      __builtin_prefetch(var + at);
      __builtin_prefetch(m + at);
      __builtin_prefetch(v + at);
    }
    const int64_t start = ids[row] * width;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      const int64_t at = start + i;
      const float g = grad[row * width + i];
      m[at] += (g - m[at]) * rate1;
      v[at] += (g * g - v[at]) * rate2;
      var[at] -= step * m[at] / (std::sqrt(v[at]) + epsilon);
    }
  }
}

// The same on some columns of every row. They are sorted, and the dense arrays are in their order.
extern "C" void AdamOnColumns(float* var, float* m, float* v, const int64_t* columns,
                              const float* grad, int64_t count, int64_t rows, int64_t width,
                              float step, float rate1, float rate2, float epsilon) {
#pragma omp parallel for schedule(static)
  for (int64_t row = 0; row < rows; ++row) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const int64_t at = row * count + i;
      m[at] += (grad[at] - m[at]) * rate1;
      v[at] += (grad[at] * grad[at] - v[at]) * rate2;
      var[row * width + columns[i]] -= step * m[at] / (std::sqrt(v[at]) + epsilon);
    }
  }
}
