"""Quantised and bf16 weights, and what waits in host memory."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from polia import PoliaError
from polia.cli import main
from polia.models.loading import load_model
from polia.training import offload
from tests import ROOT, reference, tiny
from tests.trainers import logged, make_trainer, saved_start
from tests.vzero import trainers as vzero

FOUR_BIT = {"load_in_4bit": True, "lora_rank": 4, "learning_rate": 1e-2}


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.arange(40, 60, device=model.device)[None]).logits.float().cpu()


def on(device, **settings):
    return {"use_cpu": device.type == "cpu"} | settings


def assert_same_weights(*trainers):
    assert all(map(torch.equal, *(trainer.model.parameters() for trainer in trainers)))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_4_bit_lora_trains_resumes_evaluates_and_merges(tmp_path, family, device):
    start, settings = saved_start(tmp_path, family), on(device, **FOUR_BIT, max_steps=2, save_steps=1)
    unbroken, resumed = (make_trainer(tmp_path / x, family, model=start, **settings) for x in ("unbroken", "resumed"))
    before = logits(unbroken.model)
    assert type(unbroken.model.get_decoder().layers[0].mlp.up_proj.base_layer).__name__ == "Linear4bit"
    unbroken.train()
    assert all(step["sampler_gap"] < 1e-4 for step in logged(tmp_path / "unbroken")[:2])
    resumed.train(str(tmp_path / "unbroken/checkpoint-1"))
    trained = logits(unbroken.model)
    assert reference.relative_error(logits(resumed.model), trained) < 1e-4 < reference.relative_error(before, trained)
    if device.type == "cpu":
        assert_same_weights(unbroken, resumed)

    assert reference.relative_error(logits(load_model(tmp_path / "unbroken", device=device)), trained) < 1e-5
    assert main(["merge", "--model", str(tmp_path / "unbroken"), "--output_dir", str(tmp_path / "merged")]) == 0
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    assert reference.relative_error(logits(merged), trained) < 1e-4
    flags = f"--model {tmp_path}/unbroken --data {ROOT}/examples/photos.jsonl --output_dir {tmp_path}/eval --limit 2"
    assert main(["eval", *flags.split(), "--max_completion_length", "2"]) == 0


def test_a_4_bit_adapter_knows_its_base(tmp_path):
    start = saved_start(tmp_path, "qwen3_vl")
    make_trainer(tmp_path / "run", model=start, **FOUR_BIT, max_steps=1).train()
    other = load_model(start)
    other.get_decoder().layers[1].mlp.up_proj.weight.data *= 1.1
    other.save_pretrained(start)
    with pytest.raises(PoliaError, match="was trained on other weights"):
        load_model(tmp_path / "run")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_that_is_quantised_already_takes_adapters(tmp_path, bits):
    start, quantized = saved_start(tmp_path, "qwen3_vl"), tmp_path / "quantized"
    options = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
    model = AutoModelForImageTextToText.from_pretrained(start, quantization_config=options, device_map={"": "cpu"})
    for part in (model, tiny.hf.AutoProcessor.from_pretrained(start)):
        part.save_pretrained(quantized)
    with pytest.raises(PoliaError, match="is quantised, so it needs lora_rank"):
        make_trainer(tmp_path / "refused", model=quantized)
    trainer = make_trainer(tmp_path / "run", model=quantized, lora_rank=2, max_steps=1, freeze_vision=True)
    trainer.train()
    assert logged(tmp_path / "run")[0]["grad_norm"] > 0
    assert not any(weight.requires_grad for weight in trainer.model.get_encoder(modality="image").parameters())
    assert main(["merge", "--model", str(tmp_path / "run"), "--output_dir", str(tmp_path / "merged")]) == 0
    # 8-bit layers round their inputs too.
    assert (
        reference.relative_error(logits(load_model(tmp_path / "merged")), logits(trainer.model))
        < 0.01 ** (8 / bits) * 5
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_teacher_scores_nearly_as_the_whole_one(tmp_path, bits, device):
    for part in vzero.talkative("qwen3_vl", seed=1):
        part.save_pretrained(tmp_path / "teacher")
    divergences = []
    for name, own in (("whole", None), ("quantized", bits)):
        settings = on(device, teacher=tmp_path / "teacher", teacher_bits=own, max_steps=1)
        trainer = vzero.make_trainer(tmp_path / name, **settings)
        trainer.train()
        divergences.append(logged(tmp_path / name)[0]["reverse_kl"])
    assert type(trainer.method.teacher.model.get_decoder().layers[0].mlp.up_proj).__module__.startswith("bitsandbytes")
    assert divergences[1] == pytest.approx(divergences[0], rel=0.1) and divergences[1] != divergences[0]


def test_bf16_weights_move_by_the_steps_that_fp32_takes(tmp_path):
    """On average: at this rate, rounding to the nearest would move none that is above 0.001."""
    start, changes = saved_start(tmp_path, "qwen3_vl"), []
    load_model(start, torch.bfloat16).save_pretrained(start)
    for name in ("fp32", "bf16"):
        trainer = make_trainer(tmp_path / name, model=start, learning_rate=1e-6, bf16_weights=name == "bf16", bf16=True)
        trainer.prepare_update(60)
        before = torch.cat([weight.detach().flatten().float() for weight in trainer.model.parameters()])
        for step in range(60):
            for weight in trainer.model.parameters():
                weight.grad = torch.arange(weight.numel()).sin().view_as(weight).to(weight.dtype)
            trainer.updater.apply(trainer.optimizer, trainer.lr_scheduler, step)
        changes.append(torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()]) - before)
    exact, rounded = (change[(before.abs() > 0.001) & (before.abs() < 0.25)] for change in changes)
    assert rounded @ exact / (exact @ exact) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"offload_optimizer": True}], ids=str)
def test_a_run_in_bf16_resumes_bit_for_bit(tmp_path, settings):
    settings = settings | {"bf16_weights": True, "bf16": None, "max_steps": 2, "save_steps": 1}
    unbroken, resumed = (make_trainer(tmp_path / name, **settings) for name in ("unbroken", "resumed"))
    unbroken.train()
    resumed.train(str(tmp_path / "unbroken/checkpoint-1"))
    assert_same_weights(unbroken, resumed)
    kinds = {(".lora_" in name, weight.dtype) for name, weight in unbroken.model.named_parameters()}
    assert kinds == {(False, torch.bfloat16), *[(True, torch.float32)] * ("lora_rank" in settings)}
    assert all(buffer.dtype == torch.float32 for buffer in unbroken.model.buffers())


def test_offloading_changes_no_result(tmp_path, device, monkeypatch):
    monkeypatch.setattr(offload, "OFFLOADED_PART", 3000)
    monkeypatch.setattr(offload, "_SMALLEST_MOVED", 2)
    plain = make_trainer(tmp_path / "plain", **on(device, max_steps=3))
    settings = on(device, max_steps=3, save_steps=1, offload_optimizer=True, offload_aux_model=True)
    unbroken, resumed = (make_trainer(tmp_path / name, **settings) for name in ("unbroken", "resumed"))
    plain.train()
    unbroken.train()
    resumed.train(str(tmp_path / "unbroken/checkpoint-1"))
    for trainer in (unbroken, resumed):
        waiting = [*trainer.method.reference.parameters(), *(x["exp_avg"] for x in trainer.optimizer.state.values())]
        assert all(tensor.is_cpu for tensor in waiting)
        if device.type == "cpu":
            assert_same_weights(plain, trainer)
        assert reference.relative_error(logits(trainer.model), logits(plain.model)) < 1e-3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load_in_4bit": True}, "set lora_rank"),
        (FOUR_BIT, "pass its folder or hub id"),
        (FOUR_BIT | {"rollout": "vllm"}, "vLLM cannot take quantised weights"),
        (FOUR_BIT | {"shard": True}, "shard does not work with load_in_4bit"),
        ({"bf16_weights": True}, "needs bf16 as the compute type"),
        ({"bf16_weights": True, "bf16": True, "optim": "sgd"}, "without stochastic rounding"),
        ({"offload_optimizer": True, "optim": "adafactor"}, "does not work with optim adafactor"),
        ({"offload_aux_model": True, "kl_coef": 0}, "needs a reference model or teacher of its own"),
        ({"gpu_memory": 24}, "gpu_memory has no effect on a CPU"),
        ({"ddp_bucket_cap_mb": 50}, "ddp_bucket_cap_mb is not supported"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, message):
    with pytest.raises(PoliaError, match=message):
        make_trainer(tmp_path, **settings)


def test_with_checkpointing_autocast_keeps_no_copy_of_the_weights(tmp_path):
    trainer, caching = make_trainer(tmp_path, bf16=True, gradient_checkpointing=True, max_steps=1), set()
    layer = trainer.model.get_decoder().layers[0].mlp
    layer.register_forward_pre_hook(lambda *_: caching.add(torch.is_autocast_cache_enabled()))
    trainer.train()
    assert caching == {False}
