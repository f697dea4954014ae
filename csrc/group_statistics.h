// Normalisation of values within their groups.
#pragma once

#include "common.h"

namespace polia {

// Sets members.result(i) to the z-score of members.value(i), for each i in the range.
// NaN stays out of the statistics and gets 0. A group with no spread gets exactly 0.
template <class Members>
POLIA_HD void normalize(const Members& members, Range range, Index correction, double eps) {
  Index count = 0;
  double sum = 0, lowest = HUGE_VAL, highest = -HUGE_VAL;
  for (Index i = range.begin; i < range.end; ++i) {
    const double value = members.value(i);
    if (is_missing(value)) continue;
    ++count;
    sum += value;
    lowest = smaller(lowest, value);
    highest = larger(highest, value);
  }
  if (count <= correction || !(lowest < highest)) {
    for (Index i = range.begin; i < range.end; ++i) members.result(i) = 0;
    return;
  }
  const double mean = sum / count;
  double squares = 0;
  for (Index i = range.begin; i < range.end; ++i) {
    const double value = members.value(i);
    if (!is_missing(value)) squares += (value - mean) * (value - mean);
  }
  const double spread = sqrt(squares / (count - correction)) + eps;
  for (Index i = range.begin; i < range.end; ++i) {
    const double value = members.value(i);
    members.result(i) = is_missing(value) ? 0.f : static_cast<float>((value - mean) / spread);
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
  Segments groups;

  POLIA_HD double value(Index rank) const { return task.values[groups.order[rank]]; }
  POLIA_HD float& result(Index rank) const { return task.normalized[groups.order[rank]]; }

  // The first member of a group does the work for all of it.
  POLIA_HD void operator()(Index rank) const {
    const Index id = groups.key_at(rank);
    if (rank > 0 && groups.key_at(rank - 1) == id) return;
    normalize(*this, groups.starting_at(rank, id), task.correction, task.eps);
  }
};

template <class Backend>
void run(Backend& backend, const NormalizeTask& task) {
  backend.for_each(task.count, NormalizeGroup{task, segment_by(backend, task.group_ids, task.count)});
}

}  // namespace polia
