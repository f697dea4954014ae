"""The plug-ins, in whole jobs of the installed verl and in its engine."""

import io
import os
import re
import subprocess
import sys
import tempfile
from functools import partial

import pytest

pytest.importorskip("verl")

from tests import ROOT, verl_on_cpu  # first, since it sets the platform

# isort: split

import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as dist
import transformers as hf
from hydra import compose, initialize_config_module
from PIL import Image
from verl.trainer.distillation.losses import distillation_ppo_loss
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.import_utils import load_extern_object
from verl.workers.engine import EngineRegistry
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import no_padding_2_padding

from polia.adapters.verl.samples import read_sample
from polia.demo.model import make_tokenizer
from polia.errors import PoliaError
from polia.segments import Segment
from polia_kernels import DistillObjective, PolicyObjective
from tests import reference, tiny
from vzero.teacher import AFTER_CROP, BEFORE_CROP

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


def run_job(folder, rows, overrides):
    """One step of `verl.trainer.main_ppo` on two ranks. Returns the new weights, the rollouts and the log."""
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
    weights, samples = torch.load(folder / "step", weights_only=False)
    rollouts = [sample for sample in samples if sample["loss_mask"].any()]
    assert (len(rollouts), len(samples)) == (7, 8)
    return weights, rollouts, log


def saved_model(folder, family, **options):
    model, processor = tiny.make_model(family, words=["<answer>", "<think>", " 42]"], real=False, **options)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def png(image, **options):
    image.save(buffer := io.BytesIO(), "PNG", **options)
    return {"bytes": buffer.getvalue()}


def padded(tensors):
    return torch.nn.utils.rnn.pad_sequence(list(tensors), batch_first=True)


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


def test_a_polia_job_takes_the_references_step(tmp_path):
    model, processor = saved_model(tmp_path / "student", "qwen2_5_vl")
    truth = {"Cups?": [[15, 17, 120, 100], [150, 100, 270, 183]], "Cats?": [[43, 33, 214, 167]]}
    rows = [
        {
            "prompt": [{"role": "user", "content": f"<image>{question}"}],
            "images": [png(tiny.noise(300, 200)) | {"max_pixels": 140 * 100}],
            "boxes": boxes,
            "data_source": "counting",
            "reward_model": {"ground_truth": str(len(boxes))},
        }
        for question, boxes in truth.items()
    ]
    overrides = [
        *documented("POLIA"),
        "+polia.omega=0.5",
        "trainer.val_before_train=True",
        "actor_rollout_ref.model.use_remove_padding=False",  # which for Qwen2.5-VL needs FlashAttention
        "actor_rollout_ref.actor.entropy_coeff=0.1",
        *within("actor_rollout_ref.ref", log_prob_micro_batch_size_per_gpu=2, optim="${..actor.optim}"),
        # A forward-only model would be offloaded to pinned memory, which needs a GPU.
        *within("actor_rollout_ref.ref.fsdp_config", mixed_precision="{param_dtype:fp32}", forward_only=False),
    ]
    weights, rollouts, log = run_job(tmp_path, rows, overrides)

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
    true_boxes = [*truth["Cups?"], *truth["Cats?"]]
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
    weights, rollouts, log = run_job(tmp_path, rows, overrides)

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


def configured(overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", overrides)


@pytest.fixture
def make_engine(tmp_path, monkeypatch):
    """verl's engine on one rank, for a text model: it would patch the classes of a Qwen for the whole process."""
    monkeypatch.setenv("VERL_ENGINE_DEVICE", "cuda")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)

    def make(*overrides, family="llama"):
        sizes = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.15}
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **sizes, **heads))
        model.save_pretrained(tmp_path)
        make_tokenizer([]).save_pretrained(tmp_path)
        config = configured([*on_cpu(tmp_path), *overrides])
        actor, hf_model = (omega_conf_to_dataclass(config.actor_rollout_ref[name]) for name in ("actor", "model"))
        configs = {
            "engine_config": actor.engine,
            "optimizer_config": actor.optim,
            "checkpoint_config": actor.checkpoint,
        }
        engine = EngineRegistry.new(hf_model.model_type, actor.strategy, model_config=hf_model, **configs)
        engine.initialize()
        return engine, model, actor

    yield make
    dist.destroy_process_group()


def text_batch(**options):
    def jagged(tensors):
        return torch.nested.as_nested_tensor(list(tensors), layout=torch.jagged)

    prompts, responses = ([torch.randint(256, (n,)) for n in lengths] for lengths in ((5, 1, 9, 4), (7, 3, 1, 4)))
    whole = [torch.cat(pair) for pair in zip(prompts, responses, strict=True)]
    tensors = {"prompts": prompts, "responses": responses, "input_ids": whole}
    tensors["position_ids"] = [torch.arange(len(ids)) for ids in whole]
    tensors["loss_mask"] = tensors["response_mask"] = [torch.ones_like(ids) for ids in responses]
    tensors["advantages"] = [torch.randn(len(ids)) for ids in responses]
    tensors["old_log_probs"] = [torch.randn(len(ids)) * 0.3 - 6 for ids in responses]
    settings = {"temperature": TEMPERATURE, "global_batch_size": 4, "micro_batch_size_per_gpu": 2}
    settings |= {"use_dynamic_bsz": False, "return_model_output": True}
    return tensordict_utils.get_tensordict({name: jagged(rows) for name, rows in tensors.items()}, settings | options)


@pytest.mark.parametrize("entropy_coef", [0.0, 0.3])
@pytest.mark.parametrize("layout", ["padded", "packed", "bucketed"])
def test_the_fused_head_gives_the_references_gradient(make_engine, layout, entropy_coef):
    engine, model, actor = make_engine(
        f"actor_rollout_ref.actor.entropy_coeff={entropy_coef}",
        *within("actor_rollout_ref.actor.fsdp_config", pad_to_length=layout == "bucketed", pad_to_length_bucket=32),
    )
    data = text_batch(use_remove_padding=layout != "padded", calculate_entropy=bool(entropy_coef))
    output = engine.forward_backward_batch(data, partial(ppo_loss, config=actor))

    pairs = zip(data["input_ids"].unbind(), data["prompts"].unbind(), strict=True)
    logits = padded(model(ids[None]).logits[0, len(prompt) - 1 : -1] for ids, prompt in pairs).double()
    token_ids, mask, advantages, old = (
        data[name].to_padded_tensor(0) for name in ("responses", "loss_mask", "advantages", "old_log_probs")
    )
    objective = PolicyObjective(aggregation="token_mean", dual_clip=3, entropy_coef=entropy_coef)
    loss, logprobs, _ = reference.policy_loss(
        logits, token_ids, mask.bool(), advantages, old_logprobs=old, objective=objective, temperature=TEMPERATURE
    )
    loss.backward()
    scored = output["model_output"]["log_probs"]
    assert reference.relative_error(no_padding_2_padding(scored, data), logprobs) < 1e-6
    assert scored.values().count_nonzero() == mask.sum()  # no prompt token was projected
    gradient = torch.cat([parameter.grad.full_tensor().flatten() for parameter in engine.module.parameters()])
    assert reference.relative_error(gradient, tiny.flat_gradient(model)) < 1e-5


def test_the_fused_head_gives_verls_own_gradient_under_fsdp1(make_engine, monkeypatch):
    # It only insists that the weights be on a GPU.
    monkeypatch.setattr("torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states", len)
    data, gradients = text_batch(calculate_entropy=True), []
    for model_type in ("polia", "language_model"):
        torch.manual_seed(0)
        engine, _, actor = make_engine(
            *within("actor_rollout_ref.actor", strategy="fsdp", entropy_coeff=0.3),
            *within("actor_rollout_ref.model", model_type=model_type),
        )
        engine.forward_backward_batch(data, partial(ppo_loss, config=actor))
        gradients.append(tiny.flat_gradient(engine.module))
    assert reference.relative_error(*gradients) < 1e-5


def test_the_fused_head_trains_lora_in_bf16(make_engine):
    lora = within("actor_rollout_ref.model", lora_rank=4)
    engine, model, actor = make_engine(*lora, "++actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=bf16")
    data = text_batch()
    scored = engine.forward_backward_batch(data, partial(ppo_loss, config=actor))["model_output"]["log_probs"]
    ids = data["input_ids"][0]
    expected = reference.log_softmax(model(ids[None]).logits[0, 4:-1], TEMPERATURE).gather(1, ids[5:, None])[:, 0]
    assert scored.dtype == torch.float32 and reference.relative_error(scored[0][4:-1], expected) < 2**-7
    assert all(p.grad.full_tensor().any() for name, p in engine.module.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(
    ("overrides", "options", "family", "cause"),
    [
        (["model.use_fused_kernels=True"], {}, "llama", "use_fused_kernels has no effect"),
        (["actor.fsdp_config.entropy_checkpointing=True"], {}, "llama", "entropy_checkpointing has no effect"),
        (["model.lora_rank=4", "model.target_modules=[lm_head]"], {}, "llama", "an adapter on it would never train"),
        ([], {"distillation_use_topk": True}, "llama", "top-k distillation loss needs the logits"),
        ([], {"calculate_sum_pi_squared": True}, "llama", "calculate_sum_pi_squared needs the logits"),
        ([], {}, "gemma2", "gemma2 scales or caps its logits"),
    ],
)
def test_the_fused_head_refuses_what_it_would_ignore(make_engine, overrides, options, family, cause):
    with pytest.raises(PoliaError, match=cause):
        engine, _, _ = make_engine(*(f"actor_rollout_ref.{one}" for one in overrides), family=family)
        engine.infer_batch(text_batch(**options))


@pytest.mark.parametrize(
    ("method", "override", "cause"),
    [
        ("POLIA", "+polia.omga=1", "polia.omga is not an option"),
        ("POLIA", "+polia.omega=high", "polia.omega must be a number"),
        ("POLIA", "+polia={omega:0,extrinsic_weight:0}", "nothing to learn from"),
        ("POLIA", "algorithm.adv_estimator=rloo", "adv_estimator must be grpo, not rloo"),
        ("POLIA", "algorithm.norm_adv_by_std_in_grpo=False", "norm_adv_by_std_in_grpo must be True"),
        ("V-Zero", "+vzero.teacher_decay=0.9", "vzero.teacher_decay is not an option"),
        ("V-Zero", "+vzero.gate=word", "vzero.gate must be one of"),
        ("V-Zero", "+vzero={gate:off,alpha:2}", "vzero.alpha has no effect"),
        ("V-Zero", "+vzero.gamma=-1", "vzero.gamma must be at least 0"),
        ("V-Zero", "distillation.distillation_loss.loss_mode=k1", "loss_mode must be vzero"),
        ("V-Zero", "distillation.distillation_loss.use_policy_gradient=False", "use_policy_gradient must be True"),
        ("V-Zero", "actor_rollout_ref.actor.entropy_coeff=0.01", "entropy_coeff must be 0"),
        ("V-Zero", "+actor_rollout_ref.rollout.agent.agent_loop_manager_class=a.B", "manager_class must be unset"),
    ],
)
def test_a_trainer_refuses_what_it_would_ignore(method, override, cause):
    config = configured([*documented(method), override])
    with pytest.raises(PoliaError, match=cause):
        get_trainer_cls(config.trainer.v1.trainer_mode)(config)


def test_the_gated_loss_clips_as_the_reference_and_needs_its_trainer():
    config = configured([*on_cpu("unused"), *documented("V-Zero")])
    actor, distillation = map(omega_conf_to_dataclass, (config.actor_rollout_ref.actor, config.distillation))
    data = text_batch(dp_size=1, batch_num_tokens=15)
    ids = data["input_ids"]
    logits = torch.randn(len(ids.values()), 256, requires_grad=True)
    logprobs = logits.log_softmax(-1).gather(1, ids.values().roll(-1)[:, None])[:, 0]
    teacher = -25 * torch.rand(len(logits), 2)  # some gaps are beyond 10
    data["teacher_logprobs"] = torch.nested.nested_tensor_from_jagged(teacher, ids.offsets())
    with pytest.raises(PoliaError, match="trainer_mode=vzero"):
        distillation_ppo_loss(actor, distillation, {"log_probs": logprobs}, data)

    data["evidence_gate"] = data["advantages"].abs()
    loss, _ = distillation_ppo_loss(actor, distillation, {"log_probs": logprobs}, data)
    token_ids, mask, gate, old = (
        data[name].to_padded_tensor(0) for name in ("responses", "loss_mask", "evidence_gate", "old_log_probs")
    )
    student, positive = no_padding_2_padding(logits.double(), data), no_padding_2_padding(teacher[:, 0], data)
    expected, _, metrics = reference.distill_loss(
        student, token_ids, mask.bool(), positive, gate, old_logprobs=old, objective=DistillObjective()
    )
    assert metrics["clip_share"] > 0.2
    assert reference.relative_error(*(torch.autograd.grad(one, logits)[0] for one in (loss, expected))) < 1e-5


def test_a_sample_with_boxes_in_another_frame_is_refused(tmp_path):
    def sample(image, **columns):
        return {"raw_prompt": [{"role": "user", "content": [{"type": "image", **image}]}], **columns}

    tiny.noise(60, 40).save(tmp_path / "a.png")
    upright = {"image": f"file://{tmp_path}/a.png"}
    row, size = read_sample(sample(upright, boxes=[[1, 2, 50, 30]]))
    assert (row.boxes, size) == (((1, 2, 50, 30),), (60, 40))
    with pytest.raises(PoliaError, match="outside the 60 x 40 image"):
        read_sample(sample(upright, boxes=[[100, 200, 500, 300]]))
    with pytest.raises(PoliaError, match="found 'gt_boxes' but no 'boxes'"):
        read_sample(sample(upright, gt_boxes=[[1, 2, 50, 30]]))
    (exif := Image.Exif())[274] = 6
    with pytest.raises(PoliaError, match="EXIF orientation"):
        read_sample(sample(png(tiny.noise(60, 40), exif=exif), boxes=[[1, 2, 30, 30]]))


def test_the_reward_takes_weights_and_needs_an_answer():
    score = partial(load_extern_object("pkg://polia.adapters.verl.reward", "compute_score"), "counting", extra_info={})
    assert score("<answer>two</answer>", 2, reward_weights=[4, 2]) == {"score": 4.5, "acc": 1, "format": 0.25}
    with pytest.raises(PoliaError, match="ground_truth"):
        score("<answer>two</answer>", None)


def test_loading_imports_nothing_and_a_broken_plugin_stops_no_job():
    script = """
import sys, verl
ours = {name for name in sys.modules if name.startswith(("polia", "vzero"))}
assert {"polia.adapters.verl", "vzero.verl_plugin"} <= ours and len(ours) <= 7, ours
assert not {"verl.trainer", "verl.workers", "polia_kernels"} & set(sys.modules)
sys.modules["polia_kernels"] = None
from verl.trainer.ppo.v1 import get_trainer_cls
get_trainer_cls("sync")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "polia.adapters.verl.trainer could not be loaded" in result.stderr
