"""The overrides that run verl on a CPU, and what its tests share."""

import io
import re

import torch

from tests import ROOT

TEMPERATURE, LEARNING_RATE = 0.7, 100.0


def documented(heading):
    """The overrides that docs/verl.md gives under a heading."""
    section = (ROOT / "docs/verl.md").read_text().split(f"\n## {heading}\n")[1]
    return re.search(r"```text\n(.*?)```", section, re.S)[1].split()


def within(prefix, **values):
    return [f"++{prefix}.{name}={value}" for name, value in values.items()]


def on_cpu(model):
    fp32 = {"mixed_precision": "{param_dtype:fp32}", "use_torch_compile": False}
    return [
        *documented("The fused head"),
        *within("actor_rollout_ref.model", path=model, override_config="{attn_implementation:sdpa}"),
        *within("actor_rollout_ref.actor", strategy="fsdp2", ppo_mini_batch_size=2, ppo_micro_batch_size_per_gpu=2),
        *within("actor_rollout_ref.actor.fsdp_config", **fp32),
        *within("actor_rollout_ref.actor.optim", optimizer="SGD", lr=LEARNING_RATE, weight_decay=0, clip_grad=1e9),
        *within("actor_rollout_ref.rollout", name="scripted", n=4, temperature=TEMPERATURE, calculate_log_probs=False),
        *within("actor_rollout_ref.rollout", tensor_model_parallel_size=2, log_prob_micro_batch_size_per_gpu=2),
    ]


def png(image, **options):
    image.save(buffer := io.BytesIO(), "PNG", **options)
    return {"bytes": buffer.getvalue()}


def padded(tensors):
    return torch.nn.utils.rnn.pad_sequence(list(tensors), batch_first=True)
