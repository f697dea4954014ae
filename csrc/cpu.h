// The CPU back end; common.h describes the interface.
#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "common.h"

namespace polia {

class CpuBackend {
 public:
  template <class T>
  T* allocate(Index count) {
    scratch_.emplace_back(new char[count * sizeof(T)]);
    return reinterpret_cast<T*>(scratch_.back().get());
  }

  template <class T>
  T* zeros(Index count) {
    T* values = allocate<T>(count);
    std::fill_n(values, count, T{});
    return values;
  }

  template <class Step>
  void for_each(Index count, const Step step) {
    for (Index i = 0; i < count; ++i) step(i);
  }

  template <class Less>
  Index* sorted_indices(Index count, const Less& less) {
    Index* order = allocate<Index>(count);
    std::iota(order, order + count, Index{0});
    if (!std::is_sorted(order, order + count, less)) std::stable_sort(order, order + count, less);
    return order;
  }

  template <class T>
  T read(const T* pointer) {
    return *pointer;
  }

 private:
  std::vector<std::unique_ptr<char[]>> scratch_;
};

}  // namespace polia
