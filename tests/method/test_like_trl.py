"""polia's own trainer, on TRL's rewards and loss types, against TRL's trainer on the same rollouts."""

import copy

import pytest
import torch

from tests import reference, tiny
from tests.trainers import boxy_model, logged, make_trainer

trl = pytest.importorskip("trl")

from datasets import Dataset  # noqa: E402
from trl.rewards import accuracy_reward, think_format_reward  # noqa: E402

GROUP_SIZE = 6
ROWS = [
    {"prompt": [{"role": "user", "content": "Why?" * n}], "image": tiny.noise(64, 64).rotate(90 * n), "solution": x}
    for n, x in enumerate(["$3$", r"$\frac{1}{2}$", "no formula", "$4$"], 1)
]


def length_reward(completions, **_):
    return [float(len(completion[0]["content"]) % 5) for completion in completions]


def our_trainer(folder, rewards, **settings):
    settings |= {"instruction": "", "train_sampling_strategy": "sequential", "gradient_accumulation_steps": 1}
    trainer = make_trainer(folder, "qwen2_5_vl", rows=ROWS, rewards=rewards, **settings)
    trainer.model.lm_head.weight.data[list(trainer.sampler.excluded_ids), 0] = -10  # TRL leaves no token out
    return trainer


def their_batch(ours, folder, rewards, step, **settings):
    """TRL's trainer with our first weights, and what it makes of our rollouts of one step."""
    model, _ = boxy_model("qwen2_5_vl")
    model.load_state_dict(ours.recorder.weights[0])
    for part in (model, ours.processing_class):
        part.save_pretrained(folder)
    settings |= {"num_generations": GROUP_SIZE, "per_device_train_batch_size": 2 * GROUP_SIZE, "num_iterations": 2}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    config = trl.GRPOConfig(str(folder), max_completion_length=ours.args.max_completion_length, **settings)
    theirs = trl.GRPOTrainer(str(folder), rewards, config, Dataset.from_list(ROWS))
    own = slice(2 * step, 2 * step + 2)
    sampled = [rollout.completion.token_ids for group in ours.sampled[own] for rollout in group]
    theirs._generate_single_turn = lambda *_: (sampled, None, None)
    theirs.model.train()
    theirs.current_gradient_accumulation_steps = 1
    return theirs, theirs._generate_and_score_completions(
        [copy.deepcopy(x) for x in ROWS[own] for _ in range(GROUP_SIZE)]
    )


@pytest.mark.parametrize(
    ("settings", "in_trl"),
    [
        ({"loss_type": "grpo"}, {}),
        ({"loss_type": "dapo", "clip_high": 0.1, "entropy_coef": 0.3}, {"epsilon_high": 0.1, "entropy_coef": 0.3}),
        ({"loss_type": "dr_grpo", "scale_rewards": False}, {"scale_rewards": "none"}),
        ({"loss_type": "gspo"}, {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
        ({"loss_type": "cispo", "kl_times_ratio": True}, {"epsilon_high": 1.05, "use_bias_correction_kl": True}),
    ],
    ids=lambda settings: settings.get("loss_type", ""),
)
def test_each_loss_type_gives_trls_gradient(tmp_path, settings, in_trl):
    """On a batch's second update, where ratios are clipped."""
    clips = {"clip_high": 0.05} | ({} if settings["loss_type"] == "cispo" else {"clip_low": 0.05})
    ours = our_trainer(tmp_path / "ours", [length_reward], updates_per_batch=2, learning_rate=3e-3, **clips | settings)
    ours.train()
    assert logged(tmp_path / "ours")[1]["clip_share"] > 0
    usual = {"loss_type": settings["loss_type"], "beta": 0.05, "epsilon": 0.05, "use_bias_correction_kl": False}
    theirs, batch = their_batch(ours, tmp_path / "theirs", length_reward, 1, **usual | in_trl)
    theirs.model.load_state_dict(ours.recorder.weights[1])
    theirs._compute_loss(theirs.model, batch).backward()
    assert reference.relative_error(ours.recorder.gradients[1], tiny.flat_gradient(theirs.model)) < 1e-5


def test_trls_own_rewards_give_the_values_that_they_give_in_trl(tmp_path):
    rewards, totals = [accuracy_reward, think_format_reward], []
    ours = our_trainer(tmp_path / "ours", rewards, max_completion_length=64, max_steps=2, max_sampler_gap=torch.inf)
    replies = [
        r"<think>Hm.</think>\boxed{3}",
        r"\boxed{0.5}",
        r"<think>a</think>\boxed{1/2}",
        "",
        r"\boxed{4}",
        "<think>",
    ]
    read, reward, tokenizer = ours.sampler.read, ours.method.reward, ours.processing_class.tokenizer
    scripted = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in replies]
    ours.sampler.read = lambda prompt, own: read(prompt, [type(own[0])(x, [0.0] * len(x), False) for x in scripted])
    ours.method.reward = lambda batches: (reward(batches), totals.append(batches[0].metrics))
    ours.train()
    for step, own in enumerate(totals):
        theirs, _ = their_batch(ours, tmp_path / f"theirs-{step}", rewards, step)
        expected = {name.removesuffix("_reward"): list(values) for name, values in theirs._logs["rewards"].items()}
        assert len(set(expected["accuracy"])) > 1 and len(set(expected["think_format"])) > 1
        for name, values in expected.items():
            assert own[f"reward/{name}"] == pytest.approx(values, nan_ok=True)
        assert own["reward"] == torch.tensor(list(expected.values())).nansum(dim=0).tolist()
