"""A small POLIA trainer that records its steps, and the gradient that each step should have."""

import copy
import json
import math

import torch
from transformers import TrainerCallback

from polia import (
    PoliaConfig,
    PoliaTrainer,
)
from polia.models.sharding import full_tensor
from tests import reference, tiny

# Single tokens that the model is nudged towards, so that even a random one writes boxes that match.
BOXES = ["[0,0,500,500]", "[40,0,500,450]", "[0,60,430,500]", "[500,500,999,999]", "[550,500,999,940]", "[0,900,9,999]"]
TRUE_BOXES = [[0, 0, 32, 32], [32, 32, 64, 64]]
ROWS = [
    {"image": tiny.noise(64, 64), "question": "First?", "answer": "1", "boxes": TRUE_BOXES},
    {"question": "No image?", "answer": "2"},
    {"images": [tiny.noise(64, 64), tiny.noise(40, 90)], "question": "Two?", "answer": "3", "boxes": TRUE_BOXES},
    {"image": tiny.noise(70, 50), "question": "No boxes?", "answer": "4"},
]


def length_reward(completions, rows):
    return [len(text) % 5 for text in completions]


def boxy_model(family="qwen3_vl", wide=False):
    model, processor = tiny.make_model(family, words=BOXES, wide=wide)
    favoured = [*processor.tokenizer.convert_tokens_to_ids(BOXES), processor.tokenizer.eos_token_id]
    # One hidden dimension is held high, and the head reads it as a bias.
    model.get_input_embeddings().weight.data[:, 0] = 6
    model.lm_head.weight.data[:, 0] = 0
    model.lm_head.weight.data[favoured] *= 0.3
    model.lm_head.weight.data[favoured, 0] = torch.tensor([1.4] * len(BOXES) + [1.55])
    return model, processor


class Recorder(TrainerCallback):
    """Keeps each step's weights and its gradient before clipping."""

    def __init__(self):
        self.weights, self.gradients = [], []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.weights.append({name: full_tensor(tensor).clone() for name, tensor in model.state_dict().items()})
        gradients = (full_tensor(p * 0 if p.grad is None else p.grad).flatten() for p in model.parameters())
        self.gradients.append(torch.cat(list(gradients)))


def make_trainer(
    folder, family="qwen3_vl", *, model=None, rows=ROWS, eval_rows=None, rewards=(length_reward,), **settings
):
    built, processor = boxy_model(family, wide=settings.get("rollout") == "vllm")
    defaults = {
        "output_dir": str(folder),
        "group_size": 6,
        "eval_share": 0,
        "max_completion_length": 5,
        "per_device_train_batch_size": 2,
        "max_grad_norm": 0,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
        "box_frame": "thousandths",
        "use_cpu": True,
        "bf16": False,
        "rollout": "transformers",
        "disable_tqdm": True,
    }
    config = PoliaConfig(**tiny.prompt_settings(family) | defaults | settings)
    recorder = Recorder()
    trainer = PoliaTrainer(
        model or built, config, rows, eval_rows, rewards=rewards, processing_class=processor, callbacks=[recorder]
    )
    trainer.recorder, trainer.sampled = recorder, record_samples(trainer)
    return trainer


def record_samples(trainer):
    read, groups = trainer.sampler.read, []

    def recording_read(*arguments):
        groups.append(read(*arguments))
        return groups[-1]

    trainer.sampler.read = recording_read
    return groups


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def expected_gradient(trainer, groups, *, current, old, initial):
    """Algorithm 1, one rollout at a time, through the model's own forward and the plain-Python advantages."""
    args, tokenizer = trainer.args, trainer.processing_class.tokenizer
    models = [copy.deepcopy(trainer.model) for _ in range(3)]
    for model, weights in zip(models, (current, old, initial), strict=True):
        model.load_state_dict(weights)
    losses, intrinsic_seen = [], 0
    for group in groups:
        row, (width, height) = group[0].prompt.row, group[0].prompt.image_size
        sampled = [one.completion.token_ids for one in group]
        masked = [args.mask_truncated and ids[-1] != tokenizer.eos_token_id for ids in sampled]
        texts = [tokenizer.decode(ids).removesuffix(tokenizer.eos_token) for ids in sampled]
        rewards = [math.nan if out else r for r, out in zip(length_reward(texts, None), masked, strict=True)]
        words = [(i, t, tokenizer.decode([token])) for i, ids in enumerate(sampled) for t, token in enumerate(ids)]
        found = [(i, t, json.loads(word)) for i, t, word in words if word in BOXES]
        boxes = [[edge * (width, height)[k % 2] / 1000 for k, edge in enumerate(box)] for _, _, box in found]
        objects, _, intrinsic, _ = reference.object_advantages(
            boxes,
            [i for i, _, _ in found],
            row.boxes,
            [0] * len(row.boxes),
            [(width, height)],
            rewards,
            [0] * len(group),
        )
        advantages = [
            torch.full((len(ids),), args.extrinsic_weight * z)
            for ids, z in zip(sampled, reference.z_scores(rewards), strict=True)
        ]
        for (i, t, _), match, value in zip(found, objects, intrinsic, strict=True):
            advantages[i][t] += args.omega * value
            usual = 0.25 if args.omega else 0
            penalty = usual if args.unmatched_penalty is None else args.unmatched_penalty
            advantages[i] -= penalty * (match < 0 and bool(row.boxes))
            intrinsic_seen += value != 0
        for one, ids, advantage, out in zip(group, sampled, advantages, masked, strict=True):
            if out:
                continue
            now, then, start = (
                tiny.plain_logprobs(
                    model, [group[0].prompt.segment], ids, args.temperature, trainer.sampler.excluded_ids
                )
                for model in models
            )
            ratio, advantage = (now - then.detach()).exp(), advantage.to(now.device)
            surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - args.clip_low, 1 + args.clip_high) * advantage)
            if (args.rollout == "vllm" or args.max_staleness) and args.correct_mismatch:
                mismatch = then.detach() - then.new_tensor(one.completion.logprobs)
                surrogate = surrogate * mismatch.exp().clamp_max(args.importance_cap)
            k = ratio.log() if args.kl_target == "old" else start.detach() - now
            losses.append(-surrogate + args.kl_coef * (k.exp() - k - 1))
    assert intrinsic_seen
    total = sum(loss.mean() if args.aggregation == "sequence_mean" else loss.sum() for loss in losses)
    counts = {
        "token_mean": sum(map(len, losses)),
        "constant": len(groups) * args.group_size * args.max_completion_length,
    }
    (total / counts.get(args.aggregation, len(losses))).backward()
    return tiny.flat_gradient(models[0])


def saved_start(folder, family):
    """A model that is loaded from a folder is saved under its family's original weight names."""
    for part in boxy_model(family):
        part.save_pretrained(folder / "start")
    return folder / "start"
