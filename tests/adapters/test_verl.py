"""The plug-ins, in verl's engine, and what they refuse."""

import subprocess
import sys
from functools import partial

import pytest

pytest.importorskip("verl")

from tests import ROOT, verl_on_cpu  # noqa: F401 - first, since it sets the platform

# isort: split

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
from polia_kernels import DistillObjective, PolicyObjective
from tests import reference, tiny
from tests.adapters.verl_settings import TEMPERATURE, documented, on_cpu, padded, png, within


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
        ([], {"score_centering": True}, "llama", "score_centering needs the logits"),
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
