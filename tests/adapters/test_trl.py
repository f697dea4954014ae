"""Real TRL training on a small vision-language model, with and without the swapped import."""

import copy
import json
import logging
import math
import re

import numpy as np
import pytest
import torch

from polia import PoliaError
from tests import reference, tiny
from tests.trainers import BOXES, TRUE_BOXES, Recorder, boxy_model

trl = pytest.importorskip("trl")

from datasets import Dataset  # noqa: E402
from peft import LoraConfig  # noqa: E402

from polia.adapters.trl import GRPOTrainer  # noqa: E402
from polia.adapters.trl_prefix import alike_inputs  # noqa: E402

GROUP_SIZE = 8
# Means of each micro-batch's mean, or extreme, which move a little when rollouts change places.
BY_MICRO_BATCH = re.compile("time|clip_ratio|entropy|kl")
LORA = {"peft_config": LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)}
REUSE = {"num_iterations": 2, "epsilon": 0.05}


def length_reward(completions, **_):
    return [float(len(completion[0]["content"]) % 5) for completion in completions]


def make_trainer(kind, folder, family="qwen3_vl", boxes=None, extra=(), text_rows=0, **settings):
    model, processor = boxy_model(family)
    # Random bytes are not text, and a placeholder is not a completion.
    banned = [
        token
        for token in range(model.lm_head.out_features)
        if token > 255 and token != processor.tokenizer.eos_token_id
    ]
    banned = [token for token in banned if token not in processor.tokenizer.convert_tokens_to_ids(BOXES)]
    for part in (model, processor):
        part.save_pretrained(folder / "start")
    rows = [
        {"prompt": [{"role": "user", "content": "Why?" * number}], "image": tiny.noise(64, 60 + 2 * number)}
        | ({} if boxes is None else {"boxes": boxes})
        for number in (1, 2)
    ]
    rows += [{"prompt": [{"role": "user", "content": "No image?"}], "image": None}] * text_rows
    defaults = {"num_generations": GROUP_SIZE, "per_device_train_batch_size": GROUP_SIZE, "max_completion_length": 5}
    defaults |= {"gradient_accumulation_steps": 2, "max_steps": 3, "optim": "sgd", "learning_rate": 0.05}
    defaults |= {"max_grad_norm": 0, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    defaults |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    config = trl.GRPOConfig(str(folder), generation_kwargs={"suppress_tokens": banned}, **defaults | settings)
    torch.manual_seed(0)
    recorder = Recorder()
    trainer = kind(
        str(folder / "start"), length_reward, config, Dataset.from_list(rows), callbacks=[recorder], **dict(extra)
    )
    trainer.recorder = recorder
    return trainer


def share_rollouts(ours, theirs):
    """Ours samples with its own decoder, and theirs is given those tokens. Both then shuffle alike."""
    sample, sampled = ours._generate_single_turn, []

    def record(*arguments):
        sampled.append(copy.deepcopy(result := sample(*arguments)))
        torch.manual_seed(ours.state.global_step)
        return result

    def replay(*_):
        torch.manual_seed(theirs.state.global_step)
        return sampled.pop(0)

    ours._generate_single_turn, theirs._generate_single_turn = record, replay


def assert_same_training(ours, theirs):
    share_rollouts(ours, theirs)
    for trainer in (ours, theirs):
        torch.manual_seed(0)
        trainer.train()
    assert len(ours.recorder.gradients) == 3
    for own, expected in zip(ours.recorder.gradients, theirs.recorder.gradients, strict=True):
        assert reference.relative_error(own, expected) < 1e-5
    for own, expected in zip(ours.state.log_history[:3], theirs.state.log_history, strict=False):
        expected = {name: value for name, value in expected.items() if not BY_MICRO_BATCH.search(name)}
        assert {name: own[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5, nan_ok=True)


@pytest.mark.parametrize(
    ("settings", "fallback"),
    [
        ({}, None),
        ({"loss_type": "grpo", "beta": 0.1, "temperature": 0.8, "family": "qwen2_5_vl", **REUSE}, None),
        ({"loss_type": "dr_grpo", "delta": 1.06, "mask_truncated_completions": True, **REUSE}, None),
        ({"loss_type": "luspo", "importance_sampling_level": "sequence", **REUSE}, None),
        (
            {"loss_type": "cispo", "epsilon_high": 1.02, "steps_per_generation": 2, "gradient_accumulation_steps": 1},
            None,
        ),
        ({"loss_type": "bnpo", "beta": 0.1, "extra": {"peft_config": LoraConfig(target_modules=["q_proj"])}}, None),
        ({"beta": 0.1, "text_rows": 2, **REUSE}, None),
        ({"beta": 0.1, "text_rows": 2, "extra": LORA, "gradient_checkpointing": True, "family": "qwen3_5"}, None),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "family": "qwen2_vl"}, None),
        ({"loss_type": "sapo", "entropy_coef": 0.1, **REUSE}, "loss_type sapo"),
        ({"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32"),
    ],
    ids=lambda value: value.get("loss_type", "default") if isinstance(value, dict) else str(value),
)
def test_the_swap_changes_no_gradient(tmp_path, settings, fallback, caplog):
    with caplog.at_level(logging.WARNING, "polia"):
        ours = make_trainer(GRPOTrainer, tmp_path / "ours", **settings)
    assert ours.fuses_loss == (fallback is None)
    assert (fallback or "") in caplog.text
    assert_same_training(ours, make_trainer(trl.GRPOTrainer, tmp_path / "theirs", **settings))


def test_the_swap_keeps_a_tool_mask(tmp_path):
    def with_tool_mask(trainer):
        generate = trainer._generate

        def masking(prompts):
            prompt_ids, completion_ids, _, *others = generate(prompts)
            return prompt_ids, completion_ids, [[int(t != 1) for t in range(len(x))] for x in completion_ids], *others

        trainer._generate = masking
        return trainer

    pair = (make_trainer(kind, tmp_path / kind.__module__, beta=0.1) for kind in (GRPOTrainer, trl.GRPOTrainer))
    assert_same_training(*map(with_tool_mask, pair))


def test_each_image_runs_once_in_each_pass(tmp_path, caplog):
    trainer, images = make_trainer(GRPOTrainer, tmp_path, beta=0.1, max_steps=1), []
    for model in (trainer.model, trainer.ref_model):
        model.model.visual.register_forward_hook(
            lambda _, __, named, ___: images.extend(named["grid_thw"]), with_kwargs=True
        )
    trainer.train()
    assert len(images) == 2 * len(["sampling", "reference", "update"])
    assert "once per group in the update and in the old and reference passes, and in sampling." in caplog.text


def test_the_decoder_samples_what_generate_does(tmp_path):
    """With a nucleus of one token, both are greedy."""
    sampled = []
    for kind in (GRPOTrainer, trl.GRPOTrainer):
        trainer = make_trainer(kind, tmp_path / kind.__module__, top_p=1e-6, text_rows=1)
        trainer.model.train()
        batch = trainer._generate_and_score_completions(
            [row for row in trainer.train_dataset for _ in range(GROUP_SIZE)]
        )
        sampled.append([batch[name].tolist() for name in ("prompt_ids", "completion_ids", "completion_mask")])
    assert sampled[0] == sampled[1]


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({"top_k": 5}, "sampling stays TRL's, because of top_k"),
        ({"family": "llava"}, "the model type llava rules out sharing"),
        ({"loss_type": "bnpo"}, "loss_type bnpo needs TRL's shuffled micro-batches"),
        ({"per_device_train_batch_size": 4}, "A micro-batch holds only 4 of a group"),
    ],
)
def test_the_start_up_line_says_what_is_not_shared(tmp_path, settings, line, caplog):
    make_trainer(GRPOTrainer, tmp_path, **settings)
    assert line in caplog.text


@pytest.mark.parametrize(("family", "frame"), [("qwen3_vl", None), ("qwen2_5_vl", "thousandths")])
def test_a_boxes_column_adds_the_object_advantages(tmp_path, family, frame):
    seen = []

    class ByHand(trl.GRPOTrainer):
        """TRL's own loss, on advantages from the plain-Python reference."""

        def _generate_and_score_completions(self, rows):
            batch, tokenizer = super()._generate_and_score_completions(rows), self.processing_class.tokenizer
            token_ids = [
                ids[mask.bool()] for ids, mask in zip(batch["completion_ids"], batch["completion_mask"], strict=True)
            ]
            rewards = length_reward(
                [[{"content": tokenizer.decode(ids, skip_special_tokens=True)}] for ids in token_ids]
            )
            words = [
                (i, t, tokenizer.decode([token])) for i, ids in enumerate(token_ids) for t, token in enumerate(ids)
            ]
            found = [(i, t, json.loads(word)) for i, t, word in words if word in BOXES]
            objects, _, intrinsic, _ = reference.object_advantages(
                [[edge * rows[i]["image"].size[k % 2] / 1000 for k, edge in enumerate(box)] for i, _, box in found],
                [i for i, _, _ in found],
                true_boxes * 2,
                [0, 0, 1, 1],
                [row["image"].size for row in rows[::GROUP_SIZE]],
                rewards,
                [i // GROUP_SIZE for i in range(len(rows))],
            )
            batch["advantages"] = batch["advantages"][:, None].repeat(1, batch["completion_ids"].shape[1])
            for (i, t, _), match, value in zip(found, objects, intrinsic, strict=True):
                batch["advantages"][i, t] += 0.5 * value
                batch["advantages"][i] -= 0.25 * (match < 0)
            seen.extend(intrinsic)
            return batch

        def _compute_loss(self, model, inputs):
            return super()._compute_loss(
                model, inputs | {"advantages": inputs["advantages"][:, : inputs["completion_ids"].shape[1]]}
            )

    true_boxes = [TRUE_BOXES[0], [32, 32, 64, 62]]
    extra = {"omega": 0.5, "box_frame": frame}
    ours = make_trainer(GRPOTrainer, tmp_path / "ours", family, true_boxes, extra, remove_unused_columns=True)
    assert_same_training(ours, make_trainer(ByHand, tmp_path / "theirs", family, true_boxes))
    assert any(seen)
    assert ours.state.log_history[0]["polia/matched_boxes"] > 0


def test_boxes_are_read_in_the_frame_that_trls_processor_makes(tmp_path):
    trainer = make_trainer(GRPOTrainer, tmp_path, "qwen2_5_vl", [[0, 0, 9, 9]])
    prompt = trainer._boxes._prompt({"image": tiny.noise(200, 100), "boxes": [[0, 0, 9, 9]]})
    assert prompt.to_pixels((0, 0, 98, 56)) == (0, 0, 100, 50)  # shown at 196 x 112


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"extra": {"unmatched_penalty": 1.0}}, "unmatched_penalty has no effect"),
        ({"extra": {"omega": 2.0}}, "has no 'boxes' column"),
        ({"boxes": TRUE_BOXES, "importance_sampling_level": "sequence"}, "takes one advantage per rollout"),
        ({"boxes": [[0, 0, 900, 900]]}, "lies outside the 64 x 6. image"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(PoliaError, match=message):
        make_trainer(GRPOTrainer, tmp_path, **settings).train()


def test_an_option_that_the_kernel_does_not_know_is_not_ignored(tmp_path):
    trainer = make_trainer(GRPOTrainer, tmp_path)
    trainer._entropy_bonus_enabled, trainer.entropy_coef = True, 0.1
    with pytest.raises(PoliaError, match="an option that polia does not know"):
        trainer.train()


def test_vllms_token_weights_are_fused(tmp_path):
    """On a batch as TRL makes one from an engine's output."""
    gradients = []
    for kind in (GRPOTrainer, trl.GRPOTrainer):
        settings = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 1.2}
        settings["top_k"] = 50  # so that both sample with `generate`
        trainer = make_trainer(kind, tmp_path / kind.__module__, **settings)
        trainer.model.train()
        torch.manual_seed(0)
        batch = trainer._generate_and_score_completions([trainer.train_dataset[0]] * GROUP_SIZE)
        batch["sampling_per_token_logps"] = -3 * torch.rand(batch["completion_ids"].shape)
        batch["sampling_per_token_logps"][0, 0] = math.nan
        trainer.use_vllm = trainer.args.use_vllm = True
        trainer.current_gradient_accumulation_steps = 2
        trainer._compute_loss(trainer.model, batch).backward()
        gradients.append(tiny.flat_gradient(trainer.model))
    assert reference.relative_error(*gradients) < 1e-5


def test_images_may_be_arrays_and_completions_unbounded(tmp_path):
    image = np.asarray(tiny.noise(64, 64))
    assert alike_inputs([{"image": image}], [{"image": image.copy()}])
    assert not alike_inputs([{"image": image}], [{"image": image[::-1]}])
    trainer = make_trainer(GRPOTrainer, tmp_path, max_completion_length=None)
    assert trainer.shares_prefix and not trainer.shares_sampling
