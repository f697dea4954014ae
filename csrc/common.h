// What every algorithm here is built from.
//
// An algorithm is a template over a back end, which provides:
//   T* allocate<T>(count)               scratch memory that lives as long as the back end
//   for_each(count, step)               step(i) for each i, in any order
//   Index* sorted_indices(count, less)  0 .. count-1, stably sorted
//   T read(pointer)                     one value, brought to the host
// No step adds to a value that another step writes, so results do not depend on scheduling.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define POLIA_HD __host__ __device__
#else
#define POLIA_HD
#endif

namespace polia {

using Index = std::int64_t;

struct Range {
  Index begin, end;
  POLIA_HD Index size() const { return end - begin; }
};

POLIA_HD inline double smaller(double a, double b) { return b < a ? b : a; }
POLIA_HD inline double larger(double a, double b) { return b > a ? b : a; }
POLIA_HD inline bool is_missing(double value) { return value != value; }

// Items in the order of their keys, so that the items of one key form a segment.
struct Segments {
  const Index* keys;   // [count], by item
  const Index* order;  // [count] items, sorted by key
  Index count;

  POLIA_HD Index key_at(Index rank) const { return keys[order[rank]]; }

  POLIA_HD Range find(Index key) const {
    Index begin = 0;
    for (Index end = count; begin < end;) {
      const Index middle = begin + (end - begin) / 2;
      if (key_at(middle) < key) {
        begin = middle + 1;
      } else {
        end = middle;
      }
    }
    return starting_at(begin, key);
  }

  POLIA_HD Range starting_at(Index begin, Index key) const {
    Index end = begin;
    while (end < count && key_at(end) == key) ++end;
    return {begin, end};
  }
};

struct ByKey {
  const Index* keys;
  POLIA_HD bool operator()(Index a, Index b) const { return keys[a] < keys[b]; }
};

template <class Backend>
Segments segment_by(Backend& backend, const Index* keys, Index count) {
  return {keys, backend.sorted_indices(count, ByKey{keys}), count};
}

}  // namespace polia
