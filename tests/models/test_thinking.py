"""On the released templates, each prompt ends as its model expects, and a model can earn the whole format reward."""

import json

import pytest

from polia import EvalConfig, PoliaConfig, PoliaError, PoliaTrainer, Row, WarmupConfig, WarmupTrainer, evaluate
from polia.cli import main
from polia.models.prompts import DEFAULT_INSTRUCTION, VZERO_PROMPT, PromptEncoder, PromptSettings
from tests import tiny
from tests.trainers import ROWS, logged

BARE, OPEN, CLOSED = (
    f"<|im_end|>\n<|im_start|>assistant\n{end}" for end in ("", "<think>\n", "<think>\n\n</think>\n\n")
)


def make(name, **options):
    family = {"qwen2_5": "qwen2_5_vl", "qwen3_v": "qwen3_vl", "qwen3_5": "qwen3_5"}[name[:7]]
    model, processor = tiny.make_model(family, **options)
    processor.chat_template = tiny.real_template(name.removesuffix("_thinking"))
    if name.endswith("_thinking"):  # TRL has no copy of this one. It opens the reasoning, and has no switch.
        processor.chat_template += "{%- if add_generation_prompt %}{{- '<think>\\n' }}{%- endif %}"
    return model, processor


def prompt_text(name, saved=None, method=None, **settings):
    model, processor = make(name)
    model.config.polia = saved or {}
    encoder = PromptEncoder(processor, model.config, PromptSettings(**settings), method or PromptSettings())
    text = encoder.vocabulary.decode(encoder.encode(Row("Why?", (tiny.noise(64, 64),))).segment.token_ids)
    assert bool(encoder.opening) == text.endswith(OPEN)
    return text


@pytest.mark.parametrize(
    ("name", "endings", "vzero"),  # with thinking unset, on and off; None is a refusal
    [
        ("qwen2_5_vl", (BARE, None, BARE), BARE),
        ("qwen3_vl", (BARE, None, BARE), BARE),
        ("qwen3_vl_thinking", (OPEN, OPEN, None), OPEN),
        ("qwen3_5_think", (BARE, OPEN, CLOSED), CLOSED),
        ("qwen3_5_nothink", (OPEN, OPEN, CLOSED), CLOSED),
    ],
)
def test_each_prompts_ending(name, endings, vzero):
    assert prompt_text(name, method=VZERO_PROMPT).endswith(vzero)
    for thinking, ending in zip((None, True, False), endings, strict=True):
        if ending is None:
            with pytest.raises(PoliaError, match="has no such mode"):
                prompt_text(name, thinking=thinking)
        else:
            text = prompt_text(name, thinking=thinking)
            assert text.endswith(ending) and ("inside <thinking></thinking>" in text) == (name == "qwen3_vl")


def test_a_model_that_is_not_asked_to_reason_or_was_trained_otherwise_keeps_its_prompt():
    assert prompt_text("qwen3_5_nothink", instruction="Be brief.").endswith(CLOSED)
    saved = {"method": "polia", "instruction": "Reason inside <think></think>."}
    assert prompt_text("qwen3_5_nothink", saved).endswith(f"Reason inside <think></think>.{CLOSED}")
    assert "<thinking>" not in prompt_text("qwen3_vl", saved)


@pytest.mark.parametrize(
    ("name", "start"),
    [("qwen3_vl", "<thinking>{"), ("qwen3_vl_thinking", "{"), ("qwen3_5_think", "<think>{"), ("qwen3_5_nothink", "{")],
)
def test_what_a_warm_start_teaches_earns_the_whole_reward(tmp_path, name, start):
    model, processor = make(name)
    warmup = WarmupTrainer(
        model, WarmupConfig(str(tmp_path / "warm"), max_pixels=4096), ROWS[:1], processing_class=processor
    )
    taught = warmup.method.prepare(warmup.encoder.encode(warmup.train_dataset[0]), None).prepared
    said = warmup.encoder.vocabulary.decode(taught[:-1])
    assert said.startswith(start)

    model, processor = make(name, words=[said])
    model.get_input_embeddings().weight.data[:, 0] = 60
    model.lm_head.weight.data[processor.tokenizer.convert_tokens_to_ids(said), 0] = 9
    config = PoliaConfig(str(tmp_path / "run"), max_completion_length=1, max_pixels=4096, rollout="transformers")
    PoliaTrainer(model, config, ROWS[:1], processing_class=processor).train()
    assert logged(tmp_path / "run")[0]["reward"] == 2.5


def test_a_comparison_names_a_pixel_limit_that_only_the_processor_remembers(tmp_path, capsys):
    model, processor = make("qwen2_5_vl")
    for part in (model, processor):
        part.save_pretrained(tmp_path / "base")
    config = WarmupConfig(str(tmp_path / "trained"), min_pixels=10_000)
    WarmupTrainer(tmp_path / "base", config, ROWS).save_model()
    for name in ("base", "trained"):
        evaluate(
            tmp_path / name, ROWS, EvalConfig(str(tmp_path / f"{name}-eval"), prompt="polia", max_completion_length=1)
        )
    assert json.loads((tmp_path / "trained-eval/rows/results.json").read_text())["settings"]["min_pixels"] == 10_000
    assert main(["compare", str(tmp_path / "base-eval"), str(tmp_path / "trained-eval")]) == 0
    assert "min_pixels" in capsys.readouterr().out


def test_a_run_keeps_its_prompt_over_every_resume_whatever_the_defaults_are_now(tmp_path):
    def train(steps, **settings):
        model, processor = make("qwen3_vl")
        config = WarmupConfig(str(tmp_path), max_steps=steps, max_pixels=4096, **settings)
        WarmupTrainer(model, config, ROWS, processing_class=processor).train("latest")
        return json.loads((tmp_path / "config.json").read_text())["polia"]["instruction"]

    assert train(1, instruction=DEFAULT_INSTRUCTION) == train(2) == train(3) == DEFAULT_INSTRUCTION
