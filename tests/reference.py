"""The maths in plain Python and float64 autograd. It shares no code with the package."""

import math
import statistics

import torch


def relative_error(actual, expected):
    expected = expected.detach().double().cpu()
    return float((actual.detach().double().cpu() - expected).norm() / expected.norm())


def entropy(distribution):
    return -(distribution.exp() * distribution.nan_to_num(neginf=0.0)).sum(-1)


def log_softmax(logits, temperature=1.0, excluded_ids=None, softcap=None):
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits / temperature
    if excluded_ids is not None:
        logits = logits.index_fill(-1, torch.as_tensor(excluded_ids, device=logits.device), -math.inf)
    return logits.log_softmax(-1)


def policy_loss(
    logits,
    token_ids,
    mask,
    advantages,
    *,
    objective,
    spans=None,
    old_logprobs=None,
    ref_logprobs=None,
    sampler_logprobs=None,
    importance_weights=None,
    denominator=None,
    **sampler,
):
    """Returns the loss, the log-probs and the metrics."""
    distribution = log_softmax(logits, **sampler)
    logprobs = distribution.gather(-1, token_ids[..., None])[..., 0]
    advantages = advantages.to(logits.dtype).reshape(len(mask), -1).expand(mask.shape).clone()
    for row, start, stop, value in zip(*(part.tolist() for part in spans or ()), strict=True):
        advantages[row, start:stop] += value
    ratio = own_ratio = (logprobs - (logprobs.detach() if old_logprobs is None else old_logprobs)).exp()
    if objective.ratio_level == "sequence":  # GSPO-token: the rollout's value, and the token's own gradient
        means = torch.stack([row[keep].log().mean().nan_to_num().exp() for row, keep in zip(ratio, mask, strict=True)])
        ratio = means.detach()[:, None] * (logprobs - logprobs.detach()).exp()
    bounded = ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high)
    if objective.clipping == "weight":
        gains, clipped = bounded.detach() * advantages * logprobs, (bounded != ratio) & (advantages != 0)
    else:
        gains = torch.minimum(ratio * advantages, bounded * advantages)
        gains = torch.where(advantages < 0, torch.maximum(gains, objective.dual_clip * advantages), gains)
        clipped = gains != ratio * advantages
    if objective.kl_target == "old":
        kl = own_ratio - own_ratio.log() - 1
    elif ref_logprobs is not None:
        kl = (ref_logprobs - logprobs).exp() - (ref_logprobs - logprobs) - 1
    else:
        kl = torch.zeros_like(ratio)
    if objective.kl_times_ratio:
        kl = kl * own_ratio
    importance = _importance(logprobs, old_logprobs, sampler_logprobs, importance_weights, objective)
    losses = -importance * gains + objective.kl_coef * kl
    if objective.entropy_coef:
        losses = losses - objective.entropy_coef * entropy(distribution)
    return _summary(losses, distribution, logprobs, kl, clipped, mask, objective.aggregation, denominator)


def _importance(logprobs, old_logprobs, sampler_logprobs, importance_weights, objective):
    weights = torch.ones_like(logprobs)
    if sampler_logprobs is not None:
        old = logprobs.detach() if old_logprobs is None else old_logprobs.double()
        weights = (old.exp() / sampler_logprobs.double().exp()).clamp(max=objective.importance_cap).nan_to_num(1.0)
    return weights if importance_weights is None else weights * importance_weights.reshape(len(weights), -1)


def _summary(losses, distribution, logprobs, kl, clipped, mask, aggregation, denominator):
    rollouts = [row[keep] for row, keep in zip(losses, mask, strict=True) if keep.any()]
    total = sum(row.mean() if aggregation == "sequence_mean" else row.sum() for row in rollouts)
    if denominator is None:
        denominator = mask.sum() if aggregation == "token_mean" else len(rollouts)
    metrics = {"entropy": entropy(distribution.detach()), "kl": kl.detach(), "clip_share": clipped.double()}
    return total / denominator, logprobs * mask, {name: value[mask].mean() for name, value in metrics.items()}


def distill_loss(
    logits,
    token_ids,
    mask,
    teacher_logprobs,
    gate,
    *,
    objective,
    old_logprobs=None,
    sampler_logprobs=None,
    importance_weights=None,
    denominator=None,
    **sampler,
):
    distribution = log_softmax(logits, **sampler)
    logprobs = distribution.gather(-1, token_ids[..., None])[..., 0]
    gap = logprobs.detach() - teacher_logprobs
    advantages = -gate.reshape(len(mask), -1) * gap.clamp(-objective.gap_clip, objective.gap_clip)
    log_ratio = logprobs - (logprobs.detach() if old_logprobs is None else old_logprobs)
    ratio = log_ratio.clamp(-20, 20).exp()
    losses = -torch.minimum(
        ratio * advantages, ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high) * advantages
    )
    losses = torch.where(advantages < 0, torch.minimum(losses, -objective.dual_clip * advantages), losses)
    clipped = (losses != -ratio * advantages) | (log_ratio.abs() > 20)
    losses = losses * _importance(logprobs, old_logprobs, sampler_logprobs, importance_weights, objective)
    return _summary(losses, distribution, logprobs, gap, clipped, mask, objective.aggregation, denominator)


def reverse_kl(
    logits, teacher_logits, token_ids, mask, gate, *, aggregation="sequence_mean", denominator=None, **sampler
):
    shared = min(logits.shape[-1], teacher_logits.shape[-1])
    student = log_softmax(logits[..., :shared], **sampler)
    teacher = log_softmax(teacher_logits[..., :shared], excluded_ids=sampler.get("excluded_ids"))
    possible = student.isfinite().flatten(0, 1).all(0)
    kl = (student[..., possible].exp() * (student[..., possible] - teacher[..., possible])).sum(-1)
    logprobs = student.gather(-1, token_ids[..., None])[..., 0]
    losses = gate.reshape(len(mask), -1) * kl
    return _summary(losses, student, logprobs, kl, torch.zeros_like(mask), mask, aggregation, denominator)


def evidence_gate(positive, negative, group_ids, alpha=1.0, gamma=1.0, per_token=False):
    """Lists of log-probs in; for each rollout, a list of one weight or of one per token out."""
    gaps = [[p - n for p, n in zip(*pair, strict=True)] for pair in zip(positive, negative, strict=True)]
    scores = [[max(gap, 0) - gamma * max(-gap, 0) for gap in row] for row in gaps]
    if not per_token:
        scores = [[statistics.fmean(row or [0])] for row in scores]
    owners = [group for group, row in zip(group_ids, scores, strict=True) for _ in row]
    z = iter(group_normalize([score for row in scores for score in row], owners, correction=0, eps=1e-6))
    return [[min(max(1 + alpha * next(z), 0), 2) for _ in row] for row in scores]


def z_scores(values, correction=1, eps=1e-4):
    known = [value for value in values if not math.isnan(value)]
    if len(set(known)) < 2:
        return [0.0] * len(values)
    spread = (statistics.stdev if correction else statistics.pstdev)(known) + eps
    return [0.0 if math.isnan(value) else (value - statistics.fmean(known)) / spread for value in values]


def group_normalize(values, group_ids, correction=1, eps=1e-4):
    result = [None] * len(values)
    for group in set(group_ids):
        members = [i for i, own in enumerate(group_ids) if own == group]
        for i, z in zip(members, z_scores([values[i] for i in members], correction, eps), strict=True):
            result[i] = z
    return result


def iou(a, b):
    def area(box):
        return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)

    shared = area([max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])])
    return shared / (area(a) + area(b) - shared) if shared else 0.0


def object_advantages(boxes, box_rollout, true_boxes, true_group, image_sizes, rewards, group_ids):
    """Returns each box's object, confidence and advantage, and the number of object groups per prompt."""
    kept = [{} for _ in rewards]  # for each rollout: object -> (box, confidence)
    for index, (box, rollout) in enumerate(zip(boxes, box_rollout, strict=True)):
        prompt = group_ids[rollout]
        overlaps = {k: iou(box, true) for k, true in enumerate(true_boxes) if true_group[k] == prompt}
        best = max(overlaps, key=overlaps.get, default=None)
        if best is None or overlaps[best] <= 0.5:
            continue
        true, (width, height) = true_boxes[best], image_sizes[prompt]
        distance = sum(abs((box[i] + box[i + 2]) / 2 - (true[i] + true[i + 2]) / 2) for i in (0, 1))
        confidence = 0.7 * overlaps[best] + 0.3 * (1 - distance / math.sqrt(width**2 + height**2))
        confidence = min(max(confidence, 0), 1)
        if best not in kept[rollout] or confidence > kept[rollout][best][1]:
            kept[rollout][best] = index, confidence

    objects, confidences, advantages = [-1] * len(boxes), [0.0] * len(boxes), [0.0] * len(boxes)
    counts = []
    for prompt in range(len(image_sizes)):
        rollouts = [i for i, own in enumerate(group_ids) if own == prompt]
        floor = min([0.0] + [rewards[i] for i in rollouts if not math.isnan(rewards[i])])
        evidence_sets = {frozenset(kept[i]) for i in rollouts}
        counts.append(len(evidence_sets))
        for evidence in evidence_sets:
            members = [i for i in rollouts if frozenset(kept[i]) == evidence]
            for k in evidence:
                scores = z_scores([(rewards[i] - floor) * kept[i][k][1] for i in members])
                for i, z in zip(members, scores, strict=True):
                    index, confidence = kept[i][k]
                    objects[index], confidences[index], advantages[index] = k, confidence, z
    return objects, confidences, advantages, counts
