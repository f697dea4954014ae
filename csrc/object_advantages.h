// POLIA's intrinsic advantage: match boxes to objects, group rollouts by the set of objects that they
// matched, and normalise reward x confidence per object within each such group.
#pragma once

#include <stdexcept>

#include "box.h"
#include "group_statistics.h"

namespace polia {

constexpr Index kUnmatched = -1;

struct ObjectTask {
  Index box_count, object_count, rollout_count, prompt_count;
  const Box* boxes;              // [boxes]
  const Index* box_rollout;      // [boxes]
  const Box* true_boxes;         // [objects]
  const Index* true_group;       // [objects]
  const ImageSize* image_sizes;  // [prompts]
  const double* rewards;         // [rollouts]
  const Index* group_ids;        // [rollouts]
  double eps;
  Index* object;         // [boxes], written
  double* confidence;    // [boxes], written
  float* advantage;      // [boxes], written
  Index* object_groups;  // [prompts], written
};

// The matched boxes of each rollout, in the order of their objects. Two sets compare element by element.
struct EvidenceSets {
  Index* boxes;         // [boxes]; a rollout's matched boxes fill its range
  Range* ranges;        // [rollouts]
  const Index* object;  // [boxes]

  POLIA_HD Index size(Index rollout) const { return ranges[rollout].size(); }
  POLIA_HD Index box(Index rollout, Index slot) const { return boxes[ranges[rollout].begin + slot]; }

  POLIA_HD Index compare(Index a, Index b) const {
    Index difference = size(a) - size(b);
    for (Index slot = 0; difference == 0 && slot < size(a); ++slot) {
      difference = object[box(a, slot)] - object[box(b, slot)];
    }
    return difference;
  }
};

enum Fault { kBoxRollout = 1, kTrueGroup = 2, kGroupIds = 4, kImageSizes = 8 };

// One step looks at one stretch of every input, so that the host needs a single read to know the result.
struct FindFaults {
  static constexpr Index kSteps = 1024;
  ObjectTask task;
  int* faults;  // [kSteps]

  POLIA_HD static bool strays(const Index* ids, Index count, Index limit, Index step) {
    bool found = false;
    for (Index i = step; i < count; i += kSteps) found |= ids[i] < 0 || ids[i] >= limit;
    return found;
  }

  POLIA_HD void operator()(Index step) const {
    int found = 0;
    if (strays(task.box_rollout, task.box_count, task.rollout_count, step)) found |= kBoxRollout;
    if (strays(task.true_group, task.object_count, task.prompt_count, step)) found |= kTrueGroup;
    if (strays(task.group_ids, task.rollout_count, task.prompt_count, step)) found |= kGroupIds;
    for (Index i = step; i < task.object_count && !found; i += kSteps) {
      const ImageSize image = task.image_sizes[task.true_group[i]];
      if (!(image.width > 0 && image.height > 0)) found |= kImageSizes;
    }
    faults[step] = found;
  }
};

struct MergeFaults {
  int* faults;
  POLIA_HD void operator()(Index) const {
    int found = 0;
    for (Index step = 0; step < FindFaults::kSteps; ++step) found |= faults[step];
    faults[0] = found;
  }
};

template <class Backend>
void check_indices(Backend& backend, const ObjectTask& task) {
  int* faults = backend.template allocate<int>(FindFaults::kSteps);
  backend.for_each(FindFaults::kSteps, FindFaults{task, faults});
  backend.for_each(1, MergeFaults{faults});
  const int found = backend.read(faults);
  if (found & kBoxRollout) throw std::invalid_argument("box_rollout holds an index outside rewards");
  if (found & kTrueGroup) throw std::invalid_argument("true_group holds an index outside image_sizes");
  if (found & kGroupIds) throw std::invalid_argument("group_ids holds an index outside image_sizes");
  if (found & kImageSizes) throw std::invalid_argument("image_sizes must be positive where there are true boxes");
}

struct MatchBox {
  ObjectTask task;
  Segments objects;  // by prompt; within one, by index

  POLIA_HD void operator()(Index box) const {
    const Index prompt = task.group_ids[task.box_rollout[box]];
    const Range candidates = objects.find(prompt);
    Index best = kUnmatched;
    double best_overlap = kMatchThreshold;
    for (Index rank = candidates.begin; rank < candidates.end; ++rank) {
      const double overlap = iou(task.boxes[box], task.true_boxes[objects.order[rank]]);
      if (overlap > best_overlap) {
        best = objects.order[rank];
        best_overlap = overlap;
      }
    }
    task.object[box] = best;
    task.advantage[box] = 0;
    task.confidence[box] =
        best == kUnmatched ? 0 : confidence(task.boxes[box], task.true_boxes[best], best_overlap, task.image_sizes[prompt]);
  }
};

// Puts a rollout's claims on one object side by side, the strongest first.
struct ByClaim {
  const Index* rollout;
  const Index* object;
  const double* confidence;

  POLIA_HD bool operator()(Index a, Index b) const {
    if (rollout[a] != rollout[b]) return rollout[a] < rollout[b];
    if (object[a] != object[b]) return object[a] < object[b];
    return confidence[a] > confidence[b];
  }
};

struct KeepStrongestClaims {
  ObjectTask task;
  Segments claims;  // by rollout, in ByClaim's order
  EvidenceSets evidence;

  POLIA_HD void operator()(Index rollout) const {
    const Range own = claims.find(rollout);
    Index end = own.begin, taken = kUnmatched;
    for (Index rank = own.begin; rank < own.end; ++rank) {
      const Index box = claims.order[rank];
      if (task.object[box] == taken) {
        task.object[box] = kUnmatched;
        task.confidence[box] = 0;
      } else {
        taken = task.object[box];
        evidence.boxes[end++] = box;
      }
    }
    evidence.ranges[rollout] = {own.begin, end};
  }
};

struct ByEvidence {
  const Index* group_ids;
  EvidenceSets evidence;

  POLIA_HD bool operator()(Index a, Index b) const {
    if (group_ids[a] != group_ids[b]) return group_ids[a] < group_ids[b];
    return evidence.compare(a, b) < 0;
  }
};

// One object within one object group. Its members' sets are equal, so it has the same slot in each.
struct ObjectRewards {
  const ObjectTask& task;
  const EvidenceSets& evidence;
  const Index* rollouts;
  Index slot;
  double reward_floor;

  POLIA_HD Index box(Index rank) const { return evidence.box(rollouts[rank], slot); }
  POLIA_HD float& result(Index rank) const { return task.advantage[box(rank)]; }
  POLIA_HD double value(Index rank) const {
    return (task.rewards[rollouts[rank]] - reward_floor) * task.confidence[box(rank)];
  }
};

struct ScorePrompt {
  ObjectTask task;
  Segments rollouts;  // by prompt, in ByEvidence's order
  EvidenceSets evidence;

  POLIA_HD void operator()(Index prompt) const {
    const Range own = rollouts.find(prompt);
    // Under a negative reward a better box would earn less, so the prompt's rewards are lifted to 0.
    double reward_floor = 0;
    for (Index rank = own.begin; rank < own.end; ++rank) {
      reward_floor = smaller(reward_floor, task.rewards[rollouts.order[rank]]);
    }
    Index count = 0;
    for (Range members{own.begin, own.begin}; members.begin < own.end; members.begin = members.end, ++count) {
      const Index first = rollouts.order[members.begin];
      while (members.end < own.end && evidence.compare(first, rollouts.order[members.end]) == 0) ++members.end;
      for (Index slot = 0; slot < evidence.size(first); ++slot) {
        normalize(ObjectRewards{task, evidence, rollouts.order, slot, reward_floor}, members, 1, task.eps);
      }
    }
    task.object_groups[prompt] = count;
  }
};

template <class Backend>
void run(Backend& backend, const ObjectTask& task) {
  check_indices(backend, task);
  backend.for_each(task.box_count, MatchBox{task, segment_by(backend, task.true_group, task.object_count)});

  const Index* claims = backend.sorted_indices(task.box_count, ByClaim{task.box_rollout, task.object, task.confidence});
  const EvidenceSets evidence{backend.template allocate<Index>(task.box_count),
                              backend.template allocate<Range>(task.rollout_count), task.object};
  backend.for_each(task.rollout_count, KeepStrongestClaims{task, {task.box_rollout, claims, task.box_count}, evidence});

  const Index* rollouts = backend.sorted_indices(task.rollout_count, ByEvidence{task.group_ids, evidence});
  backend.for_each(task.prompt_count, ScorePrompt{task, {task.group_ids, rollouts, task.rollout_count}, evidence});
}

}  // namespace polia
