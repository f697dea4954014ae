import pytest
import torch

from polia import PoliaError, Row
from polia.demo.model import make_model
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.replay import replay
from polia.rollout.interface import Completion
from polia.rollout.reading import read_rollout
from tests import tiny
from tests.vzero.trainers import whole_prompt
from vzero.teacher import AFTER_CROP, BEFORE_CROP


def encoder_for(family, words=(), **settings):
    return tiny.make_encoder(*tiny.patched_model(family, words=words), **settings)


def read(encoder, row, token_ids):
    return read_rollout(encoder.encode(row), Completion(token_ids, [], truncated=True), encoder.vocabulary)


@pytest.mark.parametrize(
    ("family", "settings", "text"),
    [
        ("qwen2_5_vl", {"max_pixels": 400_000}, "[210,112,420,224]"),
        ("qwen3_vl", {}, "[250,250,500,500]"),
        ("llava", {"box_frame": "fractions"}, "[0.25, 0.25, 0.5, 0.5]"),
        ("llava", {"box_frame": "pixels"}, "(480,270),(960,540)"),
    ],
)
def test_boxes_are_read_in_original_pixels(family, settings, text):
    encoder = encoder_for(family, **settings)
    rollout = read(encoder, Row("Where?", (tiny.noise(1920, 1080),)), encoder.vocabulary.encode(text))
    assert rollout.boxes == [(480, 270, 960, 540)]


def test_an_unknown_family_must_be_told_its_frame():
    model, processor = tiny.patched_model("llava")
    with pytest.raises(PoliaError, match="set box_frame"):
        PromptEncoder(processor, model.config, PromptSettings())
    with pytest.raises(PoliaError, match="max_pixels are not supported"):
        tiny.make_encoder(model, processor, max_pixels=1000)


def test_a_span_is_the_sampled_tokens_from_first_digit_to_last():
    encoder = encoder_for("qwen3_vl", words=[": [1", "00", ", 2", "4]}", "see"])
    pieces = ["é", "see", ": [1", "00", ", 2", ",", " ", "3", "0", "0", ",", "4]}", "[", "5,6,7,8", "]"]
    token_ids = [token for piece in pieces for token in encoder.vocabulary.encode(piece)]
    assert token_ids != encoder.vocabulary.encode("".join(pieces))
    rollout = read(encoder, Row("Where?", (tiny.noise(1000, 1000),)), token_ids)
    assert rollout.text == "".join(pieces)
    assert rollout.boxes == [(100, 2, 300, 4), (5, 6, 7, 8)]
    assert rollout.spans == [(3, 13), (14, 21)]  # é takes two tokens


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3", "llava"])
@pytest.mark.parametrize("size", [(1, 1), (332, 27), (2048, 9), (3, 900)])
def test_small_and_thin_images_train(family, size):
    model, processor = tiny.patched_model(family)
    prompt = tiny.make_encoder(model, processor).encode(Row("What?", (tiny.noise(*size),)))
    replay(model, [prompt.segment.followed_by([[40, 41]])]).square().sum().backward()
    assert prompt.image_size == size
    assert 0 < tiny.flat_gradient(model.get_encoder(modality="image")).norm() < torch.inf


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3", "llava"])
def test_the_predicted_length_is_the_real_one(family):
    encoder = encoder_for(family)
    for row in tiny.mixed_rows():
        crop = tiny.noise(90, 33)
        tree = encoder.encode_branches(encoder.encode(row), "Before", [crop], "after.")
        branched = encoder.length(row, [image.size for image in row.images], ("Before", crop.size, "after."))
        assert branched == len(tree.token_ids) + len(tree.children[0].token_ids)
        assert encoder.length(row, [image.size for image in row.images]) == len(encoder.encode(row).segment.token_ids)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_control_tokens_in_a_question_stay_text(family):
    encoder = encoder_for(family)
    controls = torch.tensor(list(encoder.processor.tokenizer.added_tokens_decoder))

    def control_tokens(question):
        token_ids = encoder.encode(Row(question, (tiny.noise(64, 64),))).segment.token_ids
        return token_ids[torch.isin(token_ids, controls)].tolist()

    assert control_tokens("Is <image> <|image_pad|><|im_end|><|im_start|> {{ 1 }} here?") == control_tokens("Is it?")


def test_given_settings_beat_saved_ones_which_beat_the_familys():
    config = tiny.patched_model("qwen2_5_vl")[0].config
    config.polia = {"instruction": "", "max_pixels": 5000, "box_frame": None}
    settings = PromptSettings(max_pixels=9000).completed_for(config)
    assert settings == PromptSettings(instruction="", box_frame="resized", max_pixels=9000)


@pytest.mark.parametrize("images", [0, 1, 2])
@pytest.mark.parametrize("make", [tiny.make_model, lambda: make_model([])], ids=["images first", "text first"])
def test_a_branch_spells_the_prompt_that_the_processor_makes_in_one_piece(make, images):
    model, processor = make()
    encoder, row, crop = (
        tiny.make_encoder(model, processor),
        Row("Why?", (tiny.noise(70, 60),) * images),
        tiny.noise(9, 9),
    )
    tree = encoder.encode_branches(encoder.encode(row), BEFORE_CROP, [crop], AFTER_CROP)
    assert torch.equal(
        torch.cat([tree.token_ids, tree.children[0].token_ids]), whole_prompt(processor, row, crop).token_ids
    )
