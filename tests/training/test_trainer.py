import copy
import logging

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from polia import (
    PoliaConfig,
    PoliaError,
    WarmupConfig,
    WarmupTrainer,
    answer_reward,
    format_reward,
    load_rows,
)
from polia.method.warmup import demonstration
from polia.scoring.boxes import find_boxes
from tests import reference, tiny
from tests.trainers import (
    ROWS,
    TRUE_BOXES,
    Recorder,
    boxy_model,
    expected_gradient,
    logged,
    make_trainer,
    saved_start,
)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"family": "qwen2_5_vl", "gradient_checkpointing": True},
        {"family": "idefics3", "aggregation": "sequence_sum", "temperature": 0.8},
        {"family": "qwen2_vl", "aggregation": "constant"},
        {"aggregation": "token_mean", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"aggregation": "token_mean", "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1},
        {"family": "idefics3", "freeze_vision": True},
        {"family": "qwen3_vl", "freeze_vision": True, "micro_batch_tokens": 50},
        {"omega": 0.0, "kl_coef": 0.0},
        {"extrinsic_weight": 0.0, "omega": -2.0},
        {"unmatched_penalty": 0.5, "mask_truncated": True, "group_size": 24},
        {"micro_batch_tokens": 50, "aggregation": "token_mean", "updates_per_batch": 2},
        {"lora_rank": 4, "family": "qwen3_5", "gradient_checkpointing": True, "learning_rate": 1e-2},
        {"updates_per_batch": 2, "clip_low": 0.05, "clip_high": 0.1},
        {"updates_per_batch": 2, "kl_target": "old", "kl_coef": 2.0},
    ],
    ids=str,
)
def test_each_steps_gradient_is_algorithm_one(tmp_path, settings, device):
    settings = {"group_size": 16, "use_cpu": device.type == "cpu", "train_sampling_strategy": "sequential"} | settings
    trainer = make_trainer(tmp_path, rows=ROWS * 2, **settings)
    trainer.train()
    weights = trainer.recorder.weights
    assert len(weights) == 2
    for step, actual in enumerate(trainer.recorder.gradients):
        old = weights[step - step % trainer.args.updates_per_batch]
        groups = trainer.sampled[4 * step : 4 * step + 4]
        expected = expected_gradient(trainer, groups, current=weights[step], old=old, initial=weights[0])
        assert reference.relative_error(actual, expected) < 1e-5


def test_with_no_kl_term_rollouts_with_no_advantage_skip_the_network(tmp_path):
    def tied_reward(completions, rows):
        return [len(text) % 5 * (row.question != "No image?") for text, row in zip(completions, rows, strict=True)]

    def run(kl_coef):
        trainer = make_trainer(tmp_path / str(kl_coef), rewards=[tied_reward], kl_coef=kl_coef, max_steps=1)
        lengths = []
        trainer.model.get_decoder().layers[0].mlp.register_forward_pre_hook(
            lambda _, states: lengths.append(states[0].shape[1] * torch.is_grad_enabled())
        )
        trainer.train()
        return trainer, sum(lengths)

    # At the first step the policy is the reference, so the KL term adds no gradient.
    (skipping, fewer), (plain, tokens) = run(0.0), run(0.05)
    (tied,) = (group for group in plain.sampled if group[0].prompt.row.question == "No image?")
    assert tokens - fewer >= len(tied[0].prompt.segment.token_ids) + sum(len(x.completion.token_ids) - 1 for x in tied)
    assert reference.relative_error(skipping.recorder.gradients[0], plain.recorder.gradients[0]) < 1e-5


def test_the_log_and_the_saved_model(tmp_path, device):
    settings = {"eval_rows": ROWS[:1], "eval_steps": 1, "max_steps": 2, "disable_tqdm": False}
    trainer = make_trainer(tmp_path, use_cpu=device.type == "cpu", bf16=None, **settings)
    trainer.train()
    start, first, evaluation, *_ = logged(tmp_path)
    phases = {f"seconds/{phase}" for phase in ("data", "rollout", "score", "reference", "update")}
    assert {"reward", "reward/length", "accuracy", "iou", "object_groups", "kl", "entropy", *phases} <= first.keys()
    assert first["kl"] < 1e-6
    assert first["sampler_gap"] < (1e-5 if device.type == "cpu" else 0.05)
    assert {"eval_accuracy", "eval_f1"} <= start.keys() & evaluation.keys() and start["step"] == 0

    loaded = AutoModelForImageTextToText.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), trainer.model.cpu().state_dict(), rtol=0, atol=0)
    assert loaded.config.text_config._attn_implementation == "sdpa"
    assert AutoProcessor.from_pretrained(tmp_path).image_processor.size["longest_edge"] == 96 * 96


@pytest.mark.parametrize(
    "compute", [{"bf16": True}, pytest.param({"fp16": True, "use_cpu": False}, marks=pytest.mark.gpu)]
)
def test_nearly_all_weights_of_a_bf16_checkpoint_move(tmp_path, compute):
    model = boxy_model("qwen2_5_vl")[0].bfloat16()
    before = copy.deepcopy(model.get_decoder().layers.state_dict())
    trainer = make_trainer(tmp_path, "qwen2_5_vl", model=model, learning_rate=1e-6, max_steps=6, **compute)
    trainer.train()
    after = model.get_decoder().layers.state_dict()
    assert torch.cat([(after[name].cpu() != before[name]).flatten() for name in before]).float().mean() > 0.95
    assert {state["exp_avg"].dtype for state in trainer.optimizer.state.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("settings", "checkpoint"),
    [
        ({"gradient_accumulation_steps": 1, "save_steps": 2}, 2),  # the end of an epoch
        ({"gradient_accumulation_steps": 1, "save_steps": 1}, 1),
        (
            {
                "per_device_train_batch_size": 1,
                "gradient_accumulation_steps": 1,
                "updates_per_batch": 2,
                "save_steps": 1,
            },
            2,
        ),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, settings, checkpoint):
    unbroken = make_trainer(tmp_path, max_steps=4, **settings)
    unbroken.train()
    rewards = [line["reward"] for line in logged(tmp_path) if "reward" in line]
    assert (tmp_path / "checkpoint-3").exists() == (checkpoint == 1)

    resumed = make_trainer(tmp_path, max_steps=4, **settings)
    resumed.train(str(tmp_path / f"checkpoint-{checkpoint}"))
    assert len(resumed.recorder.gradients) == 4 - checkpoint
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    assert [line["reward"] for line in logged(tmp_path) if "reward" in line] == rewards


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3", "llava"])
def test_a_resume_restores_every_weight_of_a_loaded_model(tmp_path, family):
    settings = {"model": saved_start(tmp_path, family), "max_steps": 2, "save_steps": 1}
    unbroken = make_trainer(tmp_path / "run", family, **settings)
    unbroken.train()
    for checkpoint in ("checkpoint-1", "checkpoint-2"):
        make_trainer(tmp_path / "run", family, **settings).train(str(tmp_path / "run" / checkpoint))
        saved = AutoModelForImageTextToText.from_pretrained(tmp_path / "run")
        torch.testing.assert_close(saved.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(PoliaError, match="another reference model"):
        make_trainer(tmp_path / "run", family, **settings | {"model": tmp_path / "run" / "checkpoint-1"}).train(True)
    with pytest.raises(PoliaError, match="another learning rate"):
        make_trainer(tmp_path / "run", family, learning_rate=1e-6, **settings).train(True)


def test_a_diverged_run_stops_and_saves_nothing(tmp_path):
    with pytest.raises(PoliaError, match="lower learning_rate"):
        make_trainer(tmp_path, learning_rate=1e30, max_steps=5).train()
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_folder_that_holds_a_run_is_left_alone(tmp_path):
    make_trainer(tmp_path).train()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(PoliaError, match="already holds a run"):
        make_trainer(tmp_path).train()
    assert {path: path.read_bytes() for path in before} == before


def test_a_run_with_no_signal_says_why(tmp_path, caplog):
    def zero_reward(completions, rows):
        return [0] * len(completions)

    with caplog.at_level(logging.WARNING):
        make_trainer(tmp_path, rewards=[zero_reward], max_steps=5, group_size=2).train()
    assert "every reward is 0" in caplog.text
    assert logged(tmp_path)[0]["no_signal_share"] == 1


@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
def test_a_step_with_every_rollout_masked_has_no_gradient(tmp_path, family):
    trainer = make_trainer(tmp_path, family, mask_truncated=True, max_completion_length=2)
    trainer.sampler.stop_ids = frozenset()
    trainer.train()
    assert not trainer.recorder.gradients[0].any()
    assert logged(tmp_path)[0]["truncated_share"] == 1


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_a_frozen_vision_tower_stays_as_it_was(tmp_path, family):
    trainer = make_trainer(tmp_path, family, freeze_vision=True)
    trainer.train()
    start = trainer.recorder.weights[0]
    moved = {name for name, value in trainer.model.state_dict().items() if not torch.equal(value, start[name])}
    assert "lm_head.weight" in moved
    assert not [name for name in moved if "visual" in name or "vision" in name]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_checkpointing_runs_no_backward_through_a_frozen_tower(tmp_path, family):
    trainer = make_trainer(tmp_path, family, freeze_vision=True, gradient_checkpointing=True, max_steps=1)
    tracked = []
    for layer in trainer.model.get_encoder(modality="image").modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _layer, _inputs, output: tracked.append(output.requires_grad))
    trainer.train()
    assert tracked and not any(tracked)


@pytest.mark.parametrize("options", [{"use_reentrant": True}, {"preserve_rng_state": False}])
def test_reentrant_checkpointing_is_refused_with_adapters(tmp_path, options):
    with pytest.raises(PoliaError, match="adapters may get no gradient"):
        make_trainer(tmp_path, lora_rank=2, gradient_checkpointing=True, gradient_checkpointing_kwargs=options)


def test_an_adapter_on_the_head_is_refused(tmp_path):
    class Adapted(torch.nn.Linear):
        pass

    model = boxy_model()[0]
    model.lm_head.__class__ = Adapted
    with pytest.raises(PoliaError, match="would never train"):
        make_trainer(tmp_path, model=model)


def test_a_model_that_rescales_its_logits_is_refused(tmp_path):
    model = boxy_model()[0]
    model.register_forward_hook(lambda _, inputs, output: type(output)(logits=output.logits / 8))
    with pytest.raises(PoliaError, match="scales or caps its logits"):
        make_trainer(tmp_path, model=model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_prompt_length": 24}, r"row \d: the prompt has \d+ tokens"),
        ({"kl_target": "old"}, "needs updates_per_batch above 1"),
        ({"updates_per_batch": 2}, "4 training rows do not fill one batch"),
        ({"max_steps": 0}, "max_steps must be above 0"),
        ({"learning_rate": -1}, "learning_rate must be at least 0, not -1"),
        ({"weight_decay": float("nan")}, "weight_decay must be a finite number"),
        ({"group_size": 2.5}, "group_size must be a.* integer"),
        ({"reward_weights": [0.0]}, "reward_weights are all 0"),
        ({"vision_cache_gb": 1}, "vision_cache_gb has no effect without freeze_vision"),
        ({"accelerator_config": {"split_batches": True}}, "accelerator_config is not supported"),
        ({"seed": -1}, "seed must be"),
        ({"metric_for_best_model": "loss"}, "must be one of .accuracy., .iou."),
        ({"group_size": 1}, "group_size must be above 1"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"aggregation": "mean"}, "aggregation must be one of"),
        ({"reward_weights": [1.0, 2.0]}, "one per reward"),
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor is not supported"),
        ({"fsdp": True}, "and set shard"),
        ({"shard": True}, "shard needs several processes"),
        ({"rollout": "sglang"}, "rollout must be one of"),
        ({"importance_cap": 3.0}, "importance_cap has no effect without vLLM"),
        ({"lora_alpha": 8}, "lora_alpha has no effect without lora_rank"),
        ({"lora_rank": 4, "lora_targets": ["q_proj", "lm_head"]}, "lm_head is not a layer that can take an adapter"),
        ({"torch_compile": True}, "torch_compile is not supported"),
    ],
)
def test_bad_settings_are_refused_before_training(tmp_path, settings, message):
    with pytest.raises(PoliaError, match=message):
        make_trainer(tmp_path, **settings)


def test_the_launchers_precision_is_adopted_or_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert PoliaConfig(str(tmp_path), use_cpu=True).compute_dtype == torch.bfloat16
    with pytest.raises(PoliaError, match="mixed_precision is bf16"):
        PoliaConfig(str(tmp_path), bf16=False)


def test_a_row_with_no_answer_is_refused_only_where_one_is_needed(tmp_path):
    rows = [{"question": "Why?"}]
    assert len(make_trainer(tmp_path, rows=rows).train_dataset) == 1
    with pytest.raises(PoliaError, match="row 1: missing field 'answer'"):
        make_trainer(tmp_path, rows=rows, rewards=[answer_reward])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "llava"])
def test_warmup_fits_demonstrations_by_cross_entropy(tmp_path, family):
    model, processor = tiny.make_model(family)
    start, recorder = copy.deepcopy(model), Recorder()
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0, "use_cpu": True}
    config = WarmupConfig(output_dir=str(tmp_path), **settings, **tiny.prompt_settings(family))
    trainer = WarmupTrainer(model, config, ROWS, processing_class=processor, callbacks=[recorder])
    trainer.train()

    prompts = tiny.encode_all(trainer.encoder, list(load_rows(ROWS)))
    texts = [demonstration(prompt) for prompt in prompts]
    assert format_reward(texts, [prompt.row for prompt in prompts]) == [1, 0.75, 1, 0.75]
    assert [list(prompts[0].to_pixels(found.box)) for found in find_boxes(texts[0])] == TRUE_BOXES
    targets = [processor.tokenizer.encode(text + "<|im_end|>") for text in texts]
    pairs = zip(prompts, targets, strict=True)
    loss = -torch.cat([tiny.plain_logprobs(start, [prompt.segment], ids) for prompt, ids in pairs]).mean()
    loss.backward()
    assert logged(tmp_path)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert reference.relative_error(recorder.gradients[0], tiny.flat_gradient(start)) < 1e-5


@pytest.mark.parametrize("load", [str, AutoModelForImageTextToText.from_pretrained], ids=["by name", "by the user"])
def test_a_model_from_a_folder_keeps_its_patches_when_it_changes_mode(tmp_path, load):
    """transformers' hub kernels once put Qwen3.5's own forward back, and its recurrence then ran across prompts."""
    trainer = make_trainer(tmp_path / "run", "qwen3_5", model=load(saved_start(tmp_path, "qwen3_5")), max_steps=1)
    trainer.train()
    (weights,) = trainer.recorder.weights
    expected = expected_gradient(trainer, trainer.sampled, current=weights, old=weights, initial=weights)
    assert reference.relative_error(trainer.recorder.gradients[0], expected) < 1e-5
    assert logged(tmp_path / "run")[0]["sampler_gap"] < 1e-5
    del trainer.model.get_decoder().layers[0].linear_attn.forward
    with pytest.raises(PoliaError, match="has replaced the linear-attention layers' forward"):
        trainer.evaluate(ROWS)
