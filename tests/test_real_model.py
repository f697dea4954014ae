"""SmolVLM-256M-Instruct on a real photograph."""

from dataclasses import replace

import pytest
import torch

from polia import PoliaConfig, PoliaTrainer, load_rows
from polia.replay import replay
from polia.segments import completion_tokens
from polia_kernels import PolicyObjective
from tests import ROOT, tiny
from tests.kernels.cases import from_hidden, in_float64
from tests.reference import relative_error

pytestmark = pytest.mark.download

PHOTOS = ROOT / "examples" / "photos.jsonl"


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("smolvlm"))
    config = PoliaConfig(output_dir=folder, max_completion_length=32, kl_coef=0, use_cpu=True, instruction="")
    return PoliaTrainer("HuggingFaceTB/SmolVLM-256M-Instruct", config, PHOTOS)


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
