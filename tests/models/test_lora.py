import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForImageTextToText

from polia import PoliaError
from polia.cli import main
from polia.models.adapters import add_adapters, merged_weights
from polia.models.loading import config_and_processor, load_model
from tests import tiny
from tests.backends import disturb
from tests.trainers import logged, make_trainer, saved_start
from tests.vzero import trainers as vzero

LORA = {"lora_rank": 4, "learning_rate": 1e-2, "max_steps": 2}


def logits(model, trainer):
    with torch.no_grad():
        return tiny.plain_logits(model, [trainer.encoder.encode(tiny.mixed_rows()[0]).segment], [40, 41, 42])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_an_adapter_saves_loads_and_merges(tmp_path, family):
    start, run = saved_start(tmp_path, family), tmp_path / "run"
    trainer = make_trainer(run, family, model=start, instruction="Mine.", **LORA)
    before = logits(trainer.model, trainer)
    trainer.train()
    trained = logits(trainer.model, trainer)
    assert (trained - before).abs().max() > 0.01
    assert trainer.method.reference is trainer.model
    assert [line["kl"] > 1e-9 for line in logged(run)[:2]] == [False, True]
    assert not (run / "model.safetensors").exists()

    assert main(["merge", "--model", str(run), "--output_dir", str(tmp_path / "merged")]) == 0
    by_peft = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(start), run).get_base_model()
    by_transformers = [AutoModelForImageTextToText.from_pretrained(path) for path in (run, tmp_path / "merged")]
    for model in (by_peft, *by_transformers, load_model(run)):
        torch.testing.assert_close(logits(model, trainer), trained, rtol=1e-4, atol=1e-4)
    for folder in (run, tmp_path / "merged"):
        assert config_and_processor(folder)[0].polia["instruction"] == "Mine."

    make_trainer(tmp_path / "whole", family, model=run, max_steps=1).train()
    assert (tmp_path / "whole" / "model.safetensors").exists()
    with pytest.raises(PoliaError, match="run `polia merge` first"):
        make_trainer(tmp_path / "again", family, model=run, **LORA)


def test_an_adapter_from_another_tool_loads(tmp_path):
    start = saved_start(tmp_path, "qwen3_vl")
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForImageTextToText.from_pretrained(start), config)
    adapted.save_pretrained(tmp_path / "adapter")
    trainer = make_trainer(tmp_path / "run", model=tmp_path / "adapter")
    torch.testing.assert_close(logits(trainer.model, trainer), logits(adapted.get_base_model(), trainer))


@pytest.mark.parametrize("settings", [{}, {"freeze_vision": True, "bf16": True}, {"lora_targets": ["q_proj"]}], ids=str)
def test_only_the_chosen_adapters_move(tmp_path, settings):
    trainer = make_trainer(tmp_path, **LORA | settings)
    trainer.train()
    start = trainer.recorder.weights[0]
    moved = [name for name, value in trainer.model.state_dict().items() if not torch.equal(value, start[name])]
    assert moved == [name for name in start if ".lora_" in name]
    assert any("visual" in name for name in moved) == (not settings)
    assert any("up_proj" in name for name in moved) == ("lora_targets" not in settings)


def test_a_hundred_syncs_leave_every_weight_as_it_was():
    model = tiny.make_model()[0]
    names = list(model.state_dict())
    add_adapters(model, 4, 8, None)
    disturb(model)
    before = copy.deepcopy(model.state_dict())
    for _ in range(100):
        assert [name for name, _ in merged_weights(model)] == names
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_resume_restores_the_adapters_and_their_moving_average(tmp_path):
    settings = LORA | {"teacher": "self", "teacher_decay": 0.5, "max_steps": 3, "save_steps": 1}
    unbroken, resumed = (vzero.make_trainer(tmp_path, "qwen3_vl", **settings) for _ in range(2))
    unbroken.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    for change, message in (({"lora_alpha": 1}, "lora_alpha 8"), ({"lora_targets": ["q_proj"]}, "other lora_targets")):
        with pytest.raises(PoliaError, match=message):
            vzero.make_trainer(tmp_path, "qwen3_vl", **settings | change).train(True)


def test_an_adapter_loads_only_on_the_weights_that_it_was_trained_on(tmp_path):
    start = saved_start(tmp_path, "qwen3_vl")
    first = make_trainer(tmp_path / "first", model=start)
    first.train()
    second = make_trainer(tmp_path / "second", model=first.model, **LORA)
    second.train()
    torch.testing.assert_close(
        logits(load_model(tmp_path / "second"), second), logits(second.model, second), rtol=1e-4, atol=1e-4
    )
    (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(PoliaError, match="base model is missing"):
        load_model(tmp_path / "second")
    start.rename(tmp_path / "first")
    with pytest.raises(PoliaError, match="was trained on other weights"):
        load_model(tmp_path / "second", torch.bfloat16)
