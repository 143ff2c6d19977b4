// Asks Linux for huge pages under a large buffer that a kernel is about to fill.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace tf_fused::host {

// A large tensor is often a new mapping. Faulting it in 4 KB at a time takes ten times as long as
// in huge pages, and longer than most kernels. The advice changes no contents, and may be ignored.
inline void AdviseHugePages(void* data, int64_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  static const bool enabled = [] {
    const char* setting = std::getenv("TF_FUSED_HUGE_PAGES");
    return !setting || std::string_view(setting) != "0";
  }();
  if (!enabled || !data || static_cast<uintptr_t>(bytes) < 2 * kHugePage) return;
  // Only pages that lie wholly within the buffer, so that the process holds no more than before.
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

}  // namespace tf_fused::host
