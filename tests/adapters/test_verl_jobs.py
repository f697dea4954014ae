"""The plug-ins, in whole jobs of the installed verl."""

import os
import re
import subprocess
import sys
import tempfile

import pytest

pytest.importorskip("verl")

from tests import ROOT, verl_on_cpu  # first, since it sets the platform

# isort: split

import pyarrow
import pyarrow.parquet
import torch
from torch.nn.utils import parameters_to_vector

from polia.segments import Segment
from polia_kernels import DistillObjective, PolicyObjective
from tests import reference, tiny
from tests.adapters.verl_settings import LEARNING_RATE, TEMPERATURE, documented, on_cpu, padded, png, within
from vzero.teacher import AFTER_CROP, BEFORE_CROP


def run_job(folder, rows, overrides):
    """`verl.trainer.main_ppo` on two ranks, by default for one step. Returns the log."""
    (folder / "store").unlink(missing_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := folder / "rows.parquet")
    environment = {
        "PYTHONPATH": str(ROOT),
        "HF_HOME": str(folder / "cache"),
        "VERL_TEST_FOLDER": str(folder),
        "VERL_USE_EXTERNAL_MODULES": verl_on_cpu.__name__,
        "VERL_ENGINE_DEVICE": "cuda",
        "RAY_USAGE_STATS_ENABLED": "0",
        # These two keep every socket on the loopback interface.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with tempfile.TemporaryDirectory() as short_path:  # a socket's path has at most 107 bytes
        cluster = {
            "address": "local",
            "include_dashboard": False,
            "object_store_memory": 10**8,
            "_temp_dir": short_path,
        }
        overrides = [
            *on_cpu(folder / "student"),
            *within("ray_kwargs.ray_init", num_cpus=16, num_gpus=3, **cluster),
            *within("data", train_files=data, val_files=data, train_batch_size=2, dataloader_num_workers=0),
            *within("trainer", device="cpu", n_gpus_per_node=2, total_training_steps=1, logger="[console]"),
            *within("trainer", val_before_train=False, save_freq=1, default_local_dir=folder / "checkpoints"),
            "actor_rollout_ref.rollout.agent.num_workers=1",
            "reward.num_workers=1",
            "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
            *overrides,
        ]
        command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
        with (folder / "log").open("w") as log:
            job = subprocess.run(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=log, timeout=900)
    log = (folder / "log").read_text()
    assert job.returncode == 0, log[-6000:]
    return log


def recorded(folder, step=1):
    """The weights after a step, and its rollouts."""
    weights, samples = torch.load(folder / f"step-{step}", weights_only=False)
    rollouts = [sample for sample in samples if sample["loss_mask"].any()]
    assert (len(rollouts), len(samples)) == (7, 8)
    return weights, rollouts


def saved_model(folder, family, **options):
    model, processor = tiny.make_model(family, words=["<answer>", "<think>", " 42]"], real=False, **options)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def replayed(model, rollouts):
    """The logits, token ids and mask, from the model's own forward."""
    names = "pixel_values", "image_grid_thw"
    prompts = [Segment(one["prompts"], {name: one["multi_modal_inputs"][name] for name in names}) for one in rollouts]
    logits = [tiny.plain_logits(model, [p], one["responses"]) for p, one in zip(prompts, rollouts, strict=True)]
    token_ids, mask = (padded(one[name] for one in rollouts) for name in ("responses", "loss_mask"))
    return padded(logits).double(), token_ids, mask.bool()


def assert_stepped_along(loss, model, weights):
    loss.backward()
    saved = type(model).from_pretrained(None, config=model.config, state_dict=weights)
    steps = [(old - new).flatten() for old, new in zip(model.parameters(), saved.parameters(), strict=True)]
    assert reference.relative_error(torch.cat(steps) / LEARNING_RATE, tiny.flat_gradient(model)) < 1e-5


TRUTH = {"Cups?": [[15, 17, 120, 100], [150, 100, 270, 183]], "Cats?": [[43, 33, 214, 167]]}


def polia_rows():
    return [
        {
            "prompt": [{"role": "user", "content": f"<image>{question}"}],
            "images": [png(tiny.noise(300, 200)) | {"max_pixels": 140 * 100}],
            "boxes": boxes,
            "data_source": "counting",
            "reward_model": {"ground_truth": str(len(boxes))},
        }
        for question, boxes in TRUTH.items()
    ]


def test_a_polia_job_takes_the_references_step(tmp_path):
    model, processor = saved_model(tmp_path / "student", "qwen2_5_vl")
    overrides = [
        *documented("POLIA"),
        "+polia.omega=0.5",
        "+polia.unmatched_penalty=0",
        "trainer.val_before_train=True",
        "actor_rollout_ref.model.use_remove_padding=False",  # which for Qwen2.5-VL needs FlashAttention
        "actor_rollout_ref.actor.entropy_coeff=0.1",
        *within("actor_rollout_ref.ref", log_prob_micro_batch_size_per_gpu=2, optim="${..actor.optim}"),
        # A forward-only model would be offloaded to pinned memory, which needs a GPU.
        *within("actor_rollout_ref.ref.fsdp_config", mixed_precision="{param_dtype:fp32}", forward_only=False),
    ]
    log = run_job(tmp_path, polia_rows(), overrides)
    weights, rollouts = recorded(tmp_path)

    assert all(one["multi_modal_inputs"]["image_grid_thw"].tolist() == [[1, 84 // 14, 140 // 14]] for one in rollouts)
    groups = [int(len(one["boxes"]) == 1) for one in rollouts]
    rewards = [float(one["rm_scores"].sum()) for one in rollouts]
    assert sorted(rewards) == [0.25, 0.25, 0.5, 2.0, 2.0, 2.25, 2.25]
    boxes, owners, covered = [], [], []
    for row, one in enumerate(rollouts):
        pieces = [processor.tokenizer.decode([token]) for token in one["responses"]]
        token_of = [token for token, piece in enumerate(pieces) for _ in piece]
        for found in re.finditer(r"(\d+), (\d+), (\d+), (\d+)", "".join(pieces)):
            boxes.append([int(x) * (300 / 140, 200 / 84)[i % 2] for i, x in enumerate(found.groups())])
            owners.append(row)
            covered.append(sorted(set(token_of[found.start() : found.end()])))
    true_boxes = [*TRUTH["Cups?"], *TRUTH["Cats?"]]
    intrinsic = reference.object_advantages(boxes, owners, true_boxes, [0, 0, 1], [(300, 200)] * 2, rewards, groups)[2]
    assert sum(value != 0 for value in intrinsic) == 9

    logits, token_ids, mask = replayed(model, rollouts)
    advantages = torch.tensor(reference.group_normalize(rewards, groups))[:, None] * mask
    for row, tokens, value in zip(owners, covered, intrinsic, strict=True):
        advantages[row, tokens] += 0.5 * value
    assert reference.relative_error(padded(one["advantages"] for one in rollouts), advantages) < 1e-6
    # verl counts its padding row among the rollouts.
    options = {"objective": PolicyObjective(entropy_coef=0.1), "temperature": TEMPERATURE, "denominator": 8}
    loss, logprobs, _ = reference.policy_loss(logits, token_ids, mask, advantages, **options)
    for name in ("old_log_probs", "ref_log_prob"):
        assert reference.relative_error(padded(one[name] for one in rollouts), logprobs) < 1e-6
    assert_stepped_along(loss, model, weights)
    assert "polia/object_groups:1.5" in log and "val-core/counting/acc" in log


def test_several_steps_follow_the_reference_and_a_resume_repeats_the_last(tmp_path):
    model, _ = saved_model(tmp_path / "student", "qwen2_5_vl")
    overrides = [
        *documented("POLIA"),
        "actor_rollout_ref.model.use_remove_padding=False",
        "actor_rollout_ref.actor.use_kl_loss=False",
        # With momentum, so that the resume needs the optimiser's state.
        *within("actor_rollout_ref.actor.optim", lr=0.5, override_optimizer_config="{momentum:0.9}"),
        *within("trainer", total_training_steps=3),
    ]
    run_job(tmp_path, polia_rows(), overrides)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for step in (1, 2, 3):
        (weights, rollouts), before = recorded(tmp_path, step), parameters_to_vector(model.parameters()).detach()
        advantages = padded(one["advantages"] for one in rollouts)
        assert any(len(set(one["advantages"].tolist())) > 1 for one in rollouts)  # boxes have their own
        options = {"objective": PolicyObjective(), "temperature": TEMPERATURE, "denominator": 8}
        reference.policy_loss(*replayed(model, rollouts), advantages, **options)[0].backward()
        optimizer.step()
        model.zero_grad()
        saved = type(model).from_pretrained(None, config=model.config, state_dict=weights)
        assert reference.relative_error(*(parameters_to_vector(x.parameters()) - before for x in (saved, model))) < 1e-5
        model.load_state_dict(saved.state_dict())

    (tmp_path / "step-3").unlink()
    resume = within("trainer", resume_mode="resume_path", resume_from_path=tmp_path / "checkpoints/global_step_2")
    log = run_job(tmp_path, polia_rows(), [*overrides, *resume])
    assert re.findall(r"training/global_step:(\d+)", log) == ["3"]
    torch.testing.assert_close(recorded(tmp_path, 3)[0], weights, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("gate", "family"), [("rollout", "qwen3_vl"), ("token", "qwen3_5"), ("off", "qwen3_vl")])
def test_a_vzero_job_takes_the_references_step(tmp_path, gate, family):
    model, processor = saved_model(tmp_path / "student", family, tied=True)
    teacher, _ = saved_model(tmp_path / "teacher", family, seed=1)
    image, given = tiny.noise(256, 256), [tiny.noise(64, 96), tiny.noise(64, 96).rotate(180)]
    rows = [
        {"teacher_images": [png(given[0])], "teacher_neg_images": [png(given[1])], "extra_info": None},
        {"teacher_images": None, "teacher_neg_images": None, "extra_info": {"bbox_pixel": [0, 0, 64, 64]}},
    ]
    for row, question in zip(rows, verl_on_cpu.SCRIPT, strict=True):
        row |= {"prompt": [{"role": "user", "content": f"<image>{question}"}], "images": [png(image)]}
    settings = {} if gate == "off" else {"alpha": 0.5, "gamma": 2.0}
    overrides = [
        *documented("V-Zero"),
        *within("vzero", gate=gate, **settings),
        *within("distillation.teacher_models.teacher_model", model_path=tmp_path / "teacher"),
        "distillation.teacher_models.teacher_model.inference.tensor_model_parallel_size=1",
        "distillation.n_gpus_per_node=1",
        "actor_rollout_ref.actor.loss_agg_mode=token-mean",
        # Without flash-linear-attention, verl carries Qwen3.5's state from one packed row into the next.
        f"actor_rollout_ref.model.use_remove_padding={family == 'qwen3_vl'}",
    ]
    log = run_job(tmp_path, rows, overrides)
    weights, rollouts = recorded(tmp_path)

    def taught(question, crop, response):
        picture = "<|vision_start|><|image_pad|><|vision_end|>"
        text = f"<|im_start|>{picture}{question}{BEFORE_CROP}{picture}{AFTER_CROP}<|im_end|><|im_start|>A:"
        inputs = processor(text=[text], images=[image, crop], return_tensors="pt")
        prompt = Segment(inputs["input_ids"][0], {name: inputs[name] for name in ("pixel_values", "image_grid_thw")})
        return tiny.plain_logprobs(teacher, [prompt], response).detach()

    groups = [int(one["teacher_images"] is None) for one in rollouts]
    views = [one["teacher_logprobs"][len(one["prompts"]) - 1 : -1] for one in rollouts]  # each [T, views]
    for group, stored, one in zip(groups, views, rollouts, strict=True):
        assert stored.shape[1] == (1 if gate == "off" else 2)
        crops = [image.crop((0, 0, 64, 64))] if group else given
        for crop, logprobs in zip(crops, stored.T, strict=False):
            assert (
                reference.relative_error(logprobs, taught(list(verl_on_cpu.SCRIPT)[group], crop, one["responses"]))
                < 1e-6
            )
    # The second row's negative is drawn at random, once for its group, two of whose rollouts are the same.
    twins = [stored for stored, one in zip(views, rollouts, strict=True) if len(stored) == min(map(len, views))]
    assert len(twins) == 2 and torch.equal(*twins)

    logits, token_ids, mask = replayed(model, rollouts)
    gates = torch.ones(7)
    if gate != "off":
        positive, negative = ([stored[:, view].tolist() for stored in views] for view in (0, 1))
        gates = padded(map(torch.tensor, reference.evidence_gate(positive, negative, groups, 0.5, 2, gate == "token")))
        assert gates.std() > 0.3 and "vzero/gate_spread" in log
    positive = padded(stored[:, 0] for stored in views)
    options = {"objective": DistillObjective(aggregation="token_mean"), "temperature": TEMPERATURE}
    assert_stepped_along(reference.distill_loss(logits, token_ids, mask, positive, gates, **options)[0], model, weights)
