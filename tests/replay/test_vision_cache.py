import threading

import pytest
import torch
from PIL import Image

from polia import Row, WarmupConfig, WarmupTrainer
from polia.replay import replay
from polia.replay.vision_cache import attach_vision_cache
from tests import tiny, trainers
from tests.reference import relative_error
from tests.trees import groups, logprobs_by, one_at_a_time, two_views
from tests.vzero import trainers as vzero


def cached_model(family, gigabytes=1):
    model, processor = tiny.patched_model(family)
    model.get_encoder(modality="image").requires_grad_(False)
    attach_vision_cache(model, gigabytes)
    return model, processor


@pytest.fixture
def encoded():
    """One entry each time that any tower embeds patches, which it does with its only convolution."""
    calls = []

    def count(layer, *_):
        calls.extend([1] * isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d))

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield calls


@pytest.mark.parametrize("make_trees", [groups, two_views])
@pytest.mark.parametrize("family", [family for family in tiny.PACKED if family != "internvl"])
def test_cached_outputs_give_the_models_own_values_and_gradients(family, make_trees, encoded, device):
    model, processor = cached_model(family)
    trees = make_trees(tiny.make_encoder(model.to(device), processor))
    (expected := one_at_a_time(model, trees)).sum().backward()
    gradient = tiny.flat_gradient(model)
    for is_first in (True, False):
        encoded.clear()
        (actual := logprobs_by(replay, model, trees)).sum().backward()
        assert bool(encoded) == is_first
        assert relative_error(actual, expected) < 1e-5 and relative_error(tiny.flat_gradient(model), gradient) < 1e-5


@pytest.mark.parametrize("change", ["weights", "pixel limit", "precision", "unfrozen"])
def test_the_cache_follows(change, encoded):
    model, processor = cached_model("qwen3_vl")
    row, tower = Row("?", (tiny.noise(200, 200),)), model.get_encoder(modality="image")

    def run(**settings):
        replay(model, [tiny.make_encoder(model, processor, **settings).encode(row).segment.followed_by([[40]])])

    run()
    if change == "weights":
        tower.blocks[1].attn.proj.weight.data += 1e-3
    tower.requires_grad_(change == "unfrozen")
    with torch.autocast("cpu", enabled=change == "precision"):
        run(**{"max_pixels": 64 * 64} if change == "pixel limit" else {})
    assert len(encoded) == 2


def test_the_cache_is_bounded_and_drops_the_least_recently_used(encoded):
    model, processor = cached_model("qwen2_5_vl", 2.5 * 4 * 32 * 4 / 1e9)  # an image is 4 tokens of 32 floats
    encoder = tiny.make_encoder(model, processor)
    for colour in ("red", "blue", "red", "green", "red", "blue"):
        replay(model, [encoder.encode(Row("?", (Image.new("RGB", (56, 56), colour),))).segment.followed_by([[40]])])
    assert len(encoded) == 4 and model.vision_cache.size == 2 * 4 * 32 * 4


@pytest.mark.parametrize(
    "settings", [{}, {"bf16": True}, {"lora_rank": 2, "bf16": True}, {"family": "idefics3"}], ids=str
)
def test_rollout_reference_update_and_evaluation_encode_an_image_once(tmp_path, settings, encoded):
    trainers.make_trainer(tmp_path, freeze_vision=True, eval_rows=trainers.ROWS, max_steps=3, **settings).train()
    assert len(encoded) == 3


def test_so_does_a_warm_start(tmp_path, encoded):
    model, processor = tiny.make_model()
    config = WarmupConfig(str(tmp_path), freeze_vision=True, num_train_epochs=3, **tiny.prompt_settings("qwen"))
    WarmupTrainer(model, config, trainers.ROWS, processing_class=processor).train()
    assert len(encoded) == 3


@pytest.mark.parametrize("decay", [None, 0.5])
def test_a_self_teacher_encodes_only_the_crops(tmp_path, decay, encoded):
    settings = {"teacher": "self", "teacher_decay": decay, "gate": "off", "bf16": True}
    vzero.make_trainer(tmp_path, "qwen3_vl", freeze_vision=True, num_train_epochs=2, **settings).train()
    assert len(encoded) == 2 * len(vzero.ROWS)


def test_a_resume_with_an_empty_cache_is_bit_for_bit(tmp_path):
    settings = {"freeze_vision": True, "max_steps": 3, "save_steps": 1, "gradient_accumulation_steps": 1}
    (unbroken := trainers.make_trainer(tmp_path, **settings)).train()
    (resumed := trainers.make_trainer(tmp_path, **settings)).train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("teacher", ["self", "other"])
def test_an_image_is_decoded_and_scaled_once_a_step_and_off_the_main_thread(tmp_path, monkeypatch, teacher):
    rows = [row | {"image": tmp_path / f"{index}.png"} for index, row in enumerate(vzero.ROWS)]
    for row, source in zip(rows, vzero.ROWS, strict=True):
        source["image"].save(row["image"])
    trainer, seen = vzero.make_trainer(tmp_path / "run", "qwen3_vl", rows=rows, teacher=teacher), []

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments, **options):
            seen.append((name, threading.current_thread() is threading.main_thread()))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(Image, "open")
    watch(type(trainer.processing_class.image_processor), "preprocess")
    trainer.train()
    assert sorted(seen) == [("open", False)] * 4 + [("preprocess", False)] * 4 * 3  # the image and two crops
