// Steps on ids that are already sorted. They mark what the memory system and the processor allow.
#include <sys/mman.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

constexpr int64_t kAhead = 8;  // How many rows ahead to prefetch.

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

// A step of exact mode: the lookup works out what each row has missed, and the update does so again
// and then takes Adam's step. With no `terms` it is the lazy step. The numbers stand for any
// others.
template <int kTerms>
void LookUpAndAdam(float* var, float* m, float* v, const int64_t* ids, float* rows, int64_t count,
                   int64_t width) {
  const auto missed = [](float m, float v) {
    const float root = std::sqrt(v);
    float sum = 0;
    for (int k = 0; k < kTerms; ++k) sum += 1e-4f / (root * (1 - 0.01f * k) + 1e-7f);
    return m * sum;
  };
  for (const bool updates : {false, true}) {
#pragma omp parallel for schedule(static)
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t i = 0; row + kAhead < count && i < width; i += 16) {
        const int64_t at = ids[row + kAhead] * width + i;
        __builtin_prefetch(var + at);
        if (updates || kTerms) __builtin_prefetch(m + at), __builtin_prefetch(v + at);
      }
      float* const own = rows + row * width;
      const int64_t start = ids[row] * width;
      const auto now = [&](int64_t at) { return var[at] - (kTerms ? missed(m[at], v[at]) : 0); };
      if (!updates) {
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) own[i] = now(start + i);
        continue;
      }
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        const int64_t at = start + i;
        const float value = now(at);
        m[at] += (own[i] - m[at]) * 0.1f;
        v[at] += (own[i] * own[i] - v[at]) * 0.001f;
        var[at] = value - 1e-4f * m[at] / (std::sqrt(v[at]) + 1e-7f);
      }
    }
  }
}

extern "C" void WholeAdamStep(float* var, float* m, float* v, const int64_t* ids, float* rows,
                              int64_t count, int64_t width, bool is_exact) {
  (is_exact ? LookUpAndAdam<4> : LookUpAndAdam<0>)(var, m, v, ids, rows, count, width);
}

// Adds the row `from_rows[j]` of `from` to the row `to_rows[j]` of `to`, and may then clear it.
// That is the memory traffic of a pooled lookup, of its update, and of applying a sum of gradients.
extern "C" void AddRows(float* to, const int64_t* to_rows, float* from, const int64_t* from_rows,
                        int64_t count, int64_t width, bool clears) {
#pragma omp parallel for schedule(static)
  for (int64_t j = 0; j < count; ++j) {
    for (int64_t i = 0; j + kAhead < count && i < width; i += 16) {
      __builtin_prefetch(to + to_rows[j + kAhead] * width + i);
      __builtin_prefetch(from + from_rows[j + kAhead] * width + i);
    }
    float *const target = to + to_rows[j] * width, *const source = from + from_rows[j] * width;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) target[i] += source[i];
    if (clears) std::memset(source, 0, width * sizeof(float));
  }
}
