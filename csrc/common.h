// What every algorithm here is built from.
//
// An algorithm is a template over a back end, which provides:
//   T* allocate<T>(count)               scratch memory that lives as long as the back end
//   T* zeros<T>(count)                  the same, cleared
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

constexpr Index kNone = -1;

struct Range {
  Index begin, end;
  POLIA_HD Index size() const { return end - begin; }
};

POLIA_HD inline double smaller(double a, double b) { return b < a ? b : a; }
POLIA_HD inline double larger(double a, double b) { return b > a ? b : a; }
POLIA_HD inline double positive_part(double value) { return (value + fabs(value)) / 2; }
POLIA_HD inline bool is_missing(double value) { return value != value; }

// Items in the order of their keys, so that the items of one key form a segment.
struct SortedItems {
  const Index* keys;   // [count], by item
  const Index* order;  // [count] items, sorted by key; null where they came sorted
  Index count;

  POLIA_HD Index item(Index rank) const { return order ? order[rank] : rank; }
  POLIA_HD Index key_at(Index rank) const { return keys[item(rank)]; }
};

struct ByKey {
  const Index* keys;
  POLIA_HD bool operator()(Index a, Index b) const { return keys[a] < keys[b]; }
};

// The segments of keys that lie in [0, key_count).
struct Segments : SortedItems {
  Index key_count;
  Index* starts;  // [key_count + 1]

  POLIA_HD Range of(Index key) const { return {starts[key], starts[key + 1]}; }
};

// A rank starts the segments of all keys between its neighbour's and its own.
struct FindStarts {
  Segments segments;
  POLIA_HD void operator()(Index rank) const {
    const Index last = rank < segments.count ? segments.key_at(rank) : segments.key_count;
    for (Index key = rank > 0 ? segments.key_at(rank - 1) + 1 : 0; key <= last; ++key) segments.starts[key] = rank;
  }
};

template <class Backend>
Segments segment_by(Backend& backend, const Index* keys, Index count, Index key_count, bool needs_sorting) {
  const Index* order = needs_sorting ? backend.sorted_indices(count, ByKey{keys}) : nullptr;
  const Segments segments{{keys, order, count}, key_count, backend.template allocate<Index>(key_count + 1)};
  backend.for_each(count + 1, FindStarts{segments});
  return segments;
}

}  // namespace polia
