// Normalisation of values within their groups.
#pragma once

#include "common.h"

namespace polia {

// Sets members.result(i) to the z-score of members.value(i), for each i from `first` on, by
// members.next(i), until kNone.
// NaN stays out of the statistics and gets 0. A group with no spread gets exactly 0.
template <class Members>
POLIA_HD void normalize(const Members& members, Index first, Index correction, double eps) {
  Index count = 0;
  double sum = 0, lowest = HUGE_VAL, highest = -HUGE_VAL;
  for (Index i = first; i != kNone; i = members.next(i)) {
    const double value = members.value(i);
    if (is_missing(value)) continue;
    ++count;
    sum += value;
    lowest = smaller(lowest, value);
    highest = larger(highest, value);
  }
  if (count <= correction || !(lowest < highest)) {
    for (Index i = first; i != kNone; i = members.next(i)) members.result(i) = 0;
    return;
  }
  const double mean = sum / count;
  double squares = 0;
  for (Index i = first; i != kNone; i = members.next(i)) {
    const double value = members.value(i);
    if (!is_missing(value)) squares += (value - mean) * (value - mean);
  }
  const double denominator = sqrt(squares / (count - correction)) + eps;
  for (Index i = first; i != kNone; i = members.next(i)) {
    const double value = members.value(i);
    members.result(i) = is_missing(value) ? 0.f : static_cast<float>((value - mean) / denominator);
  }
}

struct NormalizeTask {
  Index count;
  const double* values;    // [count]
  const Index* group_ids;  // [count], any integers
  Index correction;
  double eps;
  float* normalized;  // [count], written
};

struct NormalizeGroup {
  NormalizeTask task;
  SortedItems groups;

  POLIA_HD double value(Index rank) const { return task.values[groups.item(rank)]; }
  POLIA_HD float& result(Index rank) const { return task.normalized[groups.item(rank)]; }

  POLIA_HD Index next(Index rank) const {
    return rank + 1 < groups.count && groups.key_at(rank + 1) == groups.key_at(rank) ? rank + 1 : kNone;
  }

  // The first member of a group does the work for all of it.
  POLIA_HD void operator()(Index rank) const {
    if (rank > 0 && groups.key_at(rank - 1) == groups.key_at(rank)) return;
    normalize(*this, rank, task.correction, task.eps);
  }
};

template <class Backend>
void run(Backend& backend, const NormalizeTask& task) {
  const Index* order = backend.sorted_indices(task.count, ByKey{task.group_ids});
  backend.for_each(task.count, NormalizeGroup{task, {task.group_ids, order, task.count}});
}

}  // namespace polia
