#include "tf_sparse_ops/cpu/huge_pages.h"

#include <sys/mman.h>

#include <fstream>
#include <mutex>
#include <set>
#include <string>

namespace tso::cpu {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;
constexpr size_t kMostArrays = 1 << 14;  // So many are remembered.
constexpr int kCollapse = 25;            // MADV_COLLAPSE, which older headers lack.

// MADV_COLLAPSE would ignore this setting.
bool AreAllowed() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return !setting.empty() && setting.find("[never]") == std::string::npos;
}

bool IsNew(uintptr_t begin, uintptr_t end) {
  static std::mutex mutex;
  static auto& known = *new std::set<std::pair<uintptr_t, uintptr_t>>;
  const std::lock_guard<std::mutex> lock(mutex);
  if (known.size() == kMostArrays) known.clear();
  return known.insert({begin, end}).second;
}

}  // namespace

void UseHugePages(const void* array, int64_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(array);
  const uintptr_t begin = (first + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (first + bytes) / kHugePage * kHugePage;
  static const bool allowed = AreAllowed();
  if (!allowed || bytes <= 0 || end <= begin || !IsNew(begin, end)) return;
  // Both are only advice. Before Linux 6.1 the second fails, and the pages move in the background.
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  madvise(reinterpret_cast<void*>(begin), end - begin, kCollapse);
}

}  // namespace tso::cpu
