"""The section, title and explanation of each metric. One that is not listed is charted under its own name."""

from typing import NamedTuple

from .log import STEP_SECONDS


class Topic(NamedTuple):
    section: str
    title: str
    meaning: str = ""


_TOPICS = {
    "reward": Topic("learning", "Reward", "The weighted total, per rollout."),
    "accuracy": Topic("learning", "Accuracy", "The share of answers that match."),
    "iou": Topic("learning", "IoU", "Of the written boxes with the true ones."),
    "f1": Topic("learning", "F1", "Of boxes, matched one to one at IoU 0.5."),
    "reverse_kl": Topic("learning", "Reverse KL", "From the student to the teacher, per token."),
    "evidence_score": Topic("learning", "Evidence score", "How much the right crop helps a rollout."),
    "loss": Topic("learning", "Loss", "What the optimiser minimises."),
    "object_groups": Topic("objects", "Object groups", "Distinct sets of matched objects per prompt."),
    "boxes": Topic("objects", "Boxes written", "Per rollout."),
    "true_boxes": Topic("objects", "True boxes", "Per row that has any."),
    "matched_boxes": Topic("objects", "Boxes matched", "Per rollout, on rows that have true boxes."),
    "precision": Topic("objects", "Precision", "The share of written boxes that match."),
    "recall": Topic("objects", "Recall", "The share of true boxes that are matched."),
    "intrinsic_advantage": Topic("objects", "Intrinsic advantage", "Mean size, per matched box."),
    STEP_SECONDS: Topic("time", "Seconds per step", "All phases but evaluation."),
    "decode_steps": Topic("time", "Decode steps", "Sequential forwards of sampling, per step."),
    "lag": Topic("health", "Lag", "Steps from a group's first token to its update."),
    "extrinsic_advantage": Topic("health", "Extrinsic advantage", "Mean size, per rollout."),
    "no_signal_share": Topic("health", "Groups with no signal", "The share with no advantage from a reward."),
    "gate_spread": Topic("health", "Gate spread", "The gate's mean distance from 1."),
    "entropy": Topic("health", "Entropy", "Per token."),
    "kl": Topic("health", "KL", "Per token."),
    "grad_norm": Topic("health", "Gradient norm", "Before clipping."),
    "learning_rate": Topic("health", "Learning rate"),
    "completion_length": Topic("health", "Completion length", "In tokens."),
    "truncated_share": Topic("health", "Truncated", "The share of rollouts cut at the limit."),
    "clip_share": Topic("health", "Clipped", "The share of tokens whose ratio was clipped."),
    "sampler_gap": Topic("health", "Sampler gap", "Between its log-probs and the trainer's."),
    "missing_reward_share": Topic("health", "Missing rewards", "The share of rollouts with no total."),
}


def topics(names: list[str]) -> dict[str, Topic]:
    """In the page's order: a run's own metrics, such as its reward terms, come first."""
    listed = {name: topic for name, topic in _TOPICS.items() if name in names}
    return {name: _unlisted(name) for name in names if name not in listed} | listed


def _unlisted(name: str) -> Topic:
    if name.startswith("reward/"):
        return Topic("health", f"Reward: {name.removeprefix('reward/')}", "One term, before its weight.")
    return Topic("health", name)
