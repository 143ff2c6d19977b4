// Containers that never allocate.
#pragma once

#include <algorithm>
#include <initializer_list>

namespace tf_fused {

// A view of consecutive elements that someone else owns.
template <class T>
class Span {
 public:
  constexpr Span() = default;
  constexpr Span(T* data, int size) : data_(data), size_(size) {}
  template <int N>
  constexpr Span(T (&array)[N]) : data_(array), size_(N) {}

  constexpr int size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr T& operator[](int i) const { return data_[i]; }
  constexpr T* begin() const { return data_; }
  constexpr T* end() const { return data_ + size_; }

 private:
  T* data_ = nullptr;
  int size_ = 0;
};

// A vector of at most kCapacity trivial elements, which are stored inside the object. It never
// writes past its capacity.
template <class T, int kCapacity>
class InlineVector {
 public:
  InlineVector() {}
  InlineVector(std::initializer_list<T> items) {
    for (const T& item : items) push_back(item);
  }
  InlineVector(const InlineVector& other) { *this = other; }
  InlineVector& operator=(const InlineVector& other) {
    size_ = other.size_;
    for (int i = 0; i < size_; ++i) items_[i] = other.items_[i];
    return *this;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  // Appends `item` if there is room, and returns whether there was.
  [[nodiscard]] bool TryPushBack(const T& item) {
    if (size_ == kCapacity) return false;
    items_[size_++] = item;
    return true;
  }
  // Appends `item`, for callers whose checks have shown that it fits. If it does not, it is
  // dropped, and the sanitized and fuzzed builds trap.
  void push_back(const T& item) {
    [[maybe_unused]] const bool fitted = TryPushBack(item);
#if defined(TF_FUSED_TRAP_ON_OVERFLOW)
    if (!fitted) __builtin_trap();
#endif
  }
  void pop_back() { --size_; }
  void clear() { size_ = 0; }

  T& operator[](int i) { return items_[i]; }
  const T& operator[](int i) const { return items_[i]; }
  T& back() { return items_[size_ - 1]; }
  const T& back() const { return items_[size_ - 1]; }
  T* begin() { return items_; }
  T* end() { return items_ + size_; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + size_; }
  Span<const T> span() const { return {items_, size_}; }

 private:
  int size_ = 0;
  T items_[kCapacity];
};

}  // namespace tf_fused
