// POLIA's intrinsic advantage: match boxes to objects, group rollouts by the set of objects that they
// matched, and normalise reward x confidence per object within each such group.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "box.h"
#include "group_statistics.h"

namespace polia {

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
  double match_iou;  // a match needs an IoU above this
  Index* object;         // [boxes], written; kNone where unmatched
  double* confidence;    // [boxes], written
  float* advantage;      // [boxes], written
  Index* object_groups;  // [prompts], written
};

// What the host must know before it starts, so that it needs a single read. Steps only ever write 1.
struct InputFlags {
  struct Keys {
    int out_of_range, unsorted;
  } box_rollout, true_group, group_ids;
  int empty_image;
};

struct InspectInputs {
  ObjectTask task;
  InputFlags* flags;

  // Whether keys[i] exists and is in range.
  POLIA_HD static bool inspect(const Index* keys, Index count, Index limit, Index i, InputFlags::Keys& found) {
    if (i >= count) return false;
    if (i > 0 && keys[i] < keys[i - 1]) found.unsorted = 1;
    if (keys[i] >= 0 && keys[i] < limit) return true;
    found.out_of_range = 1;
    return false;
  }

  POLIA_HD void operator()(Index i) const {
    inspect(task.box_rollout, task.box_count, task.rollout_count, i, flags->box_rollout);
    inspect(task.group_ids, task.rollout_count, task.prompt_count, i, flags->group_ids);
    if (inspect(task.true_group, task.object_count, task.prompt_count, i, flags->true_group)) {
      const ImageSize image = task.image_sizes[task.true_group[i]];
      if (!(image.width > 0 && image.height > 0)) flags->empty_image = 1;
    }
  }
};

template <class Backend>
InputFlags check_inputs(Backend& backend, const ObjectTask& task) {
  InputFlags* flags = backend.template zeros<InputFlags>(1);
  backend.for_each(std::max({task.box_count, task.object_count, task.rollout_count}), InspectInputs{task, flags});
  const InputFlags found = backend.read(flags);
  if (found.box_rollout.out_of_range) throw std::invalid_argument("box_rollout holds an index outside rewards");
  if (found.true_group.out_of_range) throw std::invalid_argument("true_group holds an index outside image_sizes");
  if (found.group_ids.out_of_range) throw std::invalid_argument("group_ids holds an index outside image_sizes");
  if (found.empty_image) throw std::invalid_argument("image_sizes must be positive where there are true boxes");
  return found;
}

struct MatchBox {
  ObjectTask task;
  Segments objects;  // by prompt; within one, by index

  POLIA_HD void operator()(Index box) const {
    const Index prompt = task.group_ids[task.box_rollout[box]];
    const Range candidates = objects.of(prompt);
    const Box predicted = task.boxes[box];
    Index best = kNone;
    double best_overlap = task.match_iou;
    for (Index rank = candidates.begin; rank < candidates.end; ++rank) {
      const double overlap = iou(predicted, task.true_boxes[objects.item(rank)]);
      best += (overlap > best_overlap) * (objects.item(rank) - best);
      best_overlap = larger(best_overlap, overlap);
    }
    task.object[box] = best;
    task.advantage[box] = 0;
    task.confidence[box] =
        best == kNone ? 0 : confidence(predicted, task.true_boxes[best], best_overlap, task.image_sizes[prompt]);
  }
};

// The matched boxes of each rollout, in the order of their objects. Two sets compare element by element.
struct EvidenceSets {
  Index* boxes;           // [boxes]; a rollout's matched boxes fill its range
  Range* ranges;          // [rollouts]
  std::uint64_t* hashes;  // [rollouts]
  const Index* object;    // [boxes]

  POLIA_HD Index size(Index rollout) const { return ranges[rollout].size(); }
  POLIA_HD Index box(Index rollout, Index slot) const { return boxes[ranges[rollout].begin + slot]; }

  POLIA_HD bool equal(Index a, Index b) const {
    bool same = hashes[a] == hashes[b] && size(a) == size(b);
    for (Index slot = 0; same && slot < size(a); ++slot) same = object[box(a, slot)] == object[box(b, slot)];
    return same;
  }
};

// Of a rollout's claims on one object, the strongest stays; among equals, the first.
struct KeepStrongestClaims {
  ObjectTask task;
  Segments claims;  // boxes by rollout; within one, by index
  EvidenceSets evidence;

  POLIA_HD static std::uint64_t hash_object(Index object) {
    const std::uint64_t spread = (static_cast<std::uint64_t>(object) + 1) * 0x9E3779B97F4A7C15u;
    return (spread ^ (spread >> 29)) * 0xBF58476D1CE4E5B9u;
  }

  POLIA_HD void operator()(Index rollout) const {
    const Range range = claims.of(rollout);
    Index* const kept = evidence.boxes + range.begin;
    Index count = 0;
    std::uint64_t hash = 0;
    for (Index rank = range.begin; rank < range.end; ++rank) {
      const Index box = claims.item(rank), object = task.object[box];
      if (object == kNone) continue;
      Index slot = 0;
      for (Index i = 0; i < count; ++i) slot += task.object[kept[i]] < object;
      if (slot < count && task.object[kept[slot]] == object) {
        const Index loser = task.confidence[box] > task.confidence[kept[slot]] ? kept[slot] : box;
        kept[slot] += box - loser;
        task.object[loser] = kNone;
        task.confidence[loser] = 0;
      } else {
        for (Index i = count++; i > slot; --i) kept[i] = kept[i - 1];
        kept[slot] = box;
        hash += hash_object(object);
      }
    }
    evidence.ranges[rollout] = {range.begin, range.begin + count};
    evidence.hashes[rollout] = hash;
  }
};

// A rollout's place in its object group, which is a list in the order of the rollouts.
struct Membership {
  Index next;
  bool is_first;
  double reward;  // lifted by the prompt's lowest, if that is negative: else a better box would earn less
};

// Each prompt has its own stretch of one hash table, twice as long as it has rollouts.
struct GroupByEvidence {
  ObjectTask task;
  Segments rollouts;  // by prompt
  EvidenceSets evidence;
  Index* table;         // [2 * rollouts]
  Membership* members;  // [rollouts], written

  POLIA_HD void operator()(Index prompt) const {
    const Range range = rollouts.of(prompt);
    Index* const firsts = table + 2 * range.begin;
    const Index cells = 2 * range.size();
    for (Index cell = 0; cell < cells; ++cell) firsts[cell] = kNone;
    double floor = 0;
    for (Index rank = range.begin; rank < range.end; ++rank) floor = smaller(floor, task.rewards[rollouts.item(rank)]);

    Index count = 0;
    for (Index rank = range.end - 1; rank >= range.begin; --rank) {
      const Index rollout = rollouts.item(rank);
      Index cell = static_cast<Index>((evidence.hashes[rollout] >> 40) * cells >> 24);
      while (firsts[cell] != kNone && !evidence.equal(firsts[cell], rollout)) cell = cell + 1 == cells ? 0 : cell + 1;
      if (firsts[cell] == kNone) {
        ++count;
      } else {
        members[firsts[cell]].is_first = false;
      }
      members[rollout] = {firsts[cell], true, task.rewards[rollout] - floor};
      firsts[cell] = rollout;
    }
    task.object_groups[prompt] = count;
  }
};

// One object within one object group. Its members' sets are equal, so it has the same slot in each.
struct ObjectRewards {
  const ObjectTask& task;
  const EvidenceSets& evidence;
  const Membership* members;
  Index slot;

  POLIA_HD Index next(Index rollout) const { return members[rollout].next; }
  POLIA_HD float& result(Index rollout) const { return task.advantage[evidence.box(rollout, slot)]; }
  POLIA_HD double value(Index rollout) const {
    return members[rollout].reward * task.confidence[evidence.box(rollout, slot)];
  }
};

// The first member of an object group does the work for all of it. A group of one keeps its zeros.
struct ScoreObjectGroup {
  ObjectTask task;
  EvidenceSets evidence;
  const Membership* members;

  POLIA_HD void operator()(Index rollout) const {
    if (!members[rollout].is_first || members[rollout].next == kNone) return;
    for (Index slot = 0; slot < evidence.size(rollout); ++slot) {
      normalize(ObjectRewards{task, evidence, members, slot}, rollout, 1, task.eps);
    }
  }
};

template <class Backend>
void run(Backend& backend, const ObjectTask& task) {
  const InputFlags found = check_inputs(backend, task);
  const Index boxes = task.box_count, rollouts = task.rollout_count, prompts = task.prompt_count;
  const Segments objects = segment_by(backend, task.true_group, task.object_count, prompts, found.true_group.unsorted);
  backend.for_each(boxes, MatchBox{task, objects});

  const Segments claims = segment_by(backend, task.box_rollout, boxes, rollouts, found.box_rollout.unsorted);
  const EvidenceSets evidence{backend.template allocate<Index>(boxes), backend.template allocate<Range>(rollouts),
                              backend.template allocate<std::uint64_t>(rollouts), task.object};
  backend.for_each(rollouts, KeepStrongestClaims{task, claims, evidence});

  const Segments groups = segment_by(backend, task.group_ids, rollouts, prompts, found.group_ids.unsorted);
  Index* table = backend.template allocate<Index>(2 * rollouts);
  Membership* members = backend.template allocate<Membership>(rollouts);
  backend.for_each(prompts, GroupByEvidence{task, groups, evidence, table, members});
  backend.for_each(rollouts, ScoreObjectGroup{task, evidence, members});
}

}  // namespace polia
