"""SmolVLM-256M-Instruct on a real photograph."""

from dataclasses import replace

import pytest
import torch

from polia import PoliaConfig, PoliaTrainer, load_rows
from polia.cli import main
from polia.models.loading import load_model
from polia.replay import replay
from polia.segments import completion_tokens
from polia_kernels import PolicyObjective
from tests import ROOT, tiny
from tests.kernels.cases import from_hidden, in_float64
from tests.reference import relative_error

pytestmark = pytest.mark.download

PHOTOS = ROOT / "examples" / "photos.jsonl"
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("smolvlm"))
    config = PoliaConfig(output_dir=folder, max_completion_length=32, kl_coef=0, use_cpu=True, instruction="")
    return PoliaTrainer(MODEL, config, PHOTOS)


@pytest.fixture(scope="module")
def group(trainer):
    prompt = trainer.encoder.encode(replace(load_rows(PHOTOS)[12], question="Describe this image in detail."))
    return trainer.sampler.sample([prompt], group_size=8, temperature=1.0)[0]


def test_it_sees_the_photograph_and_samples_what_a_plain_forward_gives(trainer, group):
    assert sum("coffee" in one.text.lower() or "cup" in one.text.lower() for one in group) >= 4
    completion = group[0].completion
    with torch.no_grad():
        expected = tiny.plain_logprobs(
            trainer.model, [group[0].prompt.segment], completion.token_ids, 1, trainer.sampler.excluded_ids
        )
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_token_pieces_spell_the_decoded_text(trainer):
    vocabulary, text = trainer.encoder.vocabulary, ' A cup: {"bbox_2d": [12, 3.5,\n 456,  78]}</think>'
    assert "".join(map(vocabulary.piece, vocabulary.encode(text))) == text


def test_bf16_gradients_are_within_half_a_percent_on_real_hidden_states(trainer, group, device):
    trees = [group[0].prompt.segment.followed_by(one.completion.token_ids for one in group)]
    token_ids, mask = completion_tokens(trees)
    with torch.no_grad():
        hidden = replay(trainer.model, trees)
    case = {"hidden": hidden.bfloat16(), "weight": trainer.model.lm_head.weight.bfloat16()}
    case |= {"token_ids": token_ids, "mask": mask, "advantages": torch.randn(8)}
    case = {name: value.to(device) for name, value in case.items()} | {"objective": PolicyObjective()}
    actual, expected = from_hidden(case), in_float64(case)
    errors = {name: relative_error(actual[name], expected[name]) for name in ("hidden.grad", "weight.grad")}
    errors["logprobs"] = float((actual["logprobs"] - expected["logprobs"]).abs().max())
    print(errors)
    assert max(errors["hidden.grad"], errors["weight.grad"]) < 5e-3
    assert errors["logprobs"] < 1e-3


def test_4_bit_lora_trains_resumes_evaluates_and_merges(tmp_path):
    def command(text):
        assert main(text.split()) == 0

    def logits(folder, **options):
        with torch.no_grad():
            return load_model(tmp_path / folder, **options)(input_ids=torch.arange(100, 120)[None]).logits

    rows = tmp_path / "rows.jsonl"
    rows.write_text(
        '{"question": "Name a colour.", "answer": "red"}\n{"question": "Name a fruit.", "answer": "pear"}\n'
    )
    train = f"train --model {MODEL} --data {rows} --load_in_4bit --lora_rank 4 --learning_rate 1e-3 --group_size 2"
    train += f" --max_completion_length 3 --gradient_accumulation_steps 1 --rewards {__file__}:place_reward --use_cpu"
    command(f"{train} --output_dir {tmp_path}/run --save_steps 1 --eval_share 0")
    command(
        f"{train} --output_dir {tmp_path}/resumed --resume_from_checkpoint {tmp_path}/run/checkpoint-1 --eval_share 0"
    )
    trained, resumed = ((tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("run", "resumed"))
    assert trained == resumed
    command(f"eval --model {tmp_path}/run --data {rows} --output_dir {tmp_path}/eval --max_completion_length 2")
    command(f"merge --model {tmp_path}/run --output_dir {tmp_path}/merged")
    assert (
        relative_error(logits("merged"), logits("run"))
        < 1e-4
        < relative_error(logits("run/checkpoint-1"), logits("run"))
    )


def place_reward(completions, rows):
    return list(range(len(completions)))
