"""A model's files are read whole or refused, and what is saved lacks nothing that its base had."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from polia.cli import main
from polia.models.loading import load_model
from tests import ROOT
from tests.trainers import make_trainer, saved_start

DATA = f"--data {ROOT}/examples/photos.jsonl --max_pixels 4096 --max_completion_length 1"


def rewrite(path, change):
    save_file(change({name: value.clone() for name, value in load_file(path).items()}), path, {"format": "pt"})


@pytest.mark.parametrize("command", ["train", "eval"])
@pytest.mark.parametrize("shape", [None, (3, 3)], ids=["missing", "other shape"])
def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path, capsys, command, shape):
    name, start = "model.language_model.layers.1.mlp.up_proj.weight", saved_start(tmp_path, "qwen3_vl")
    spoilt = {name: torch.zeros(shape)} if shape else {}
    rewrite(start / "model.safetensors", lambda weights: {key: x for key, x in weights.items() if key != name} | spoilt)
    assert main(f"{command} --model {start} {DATA} --output_dir {tmp_path}/out".split()) == 2
    assert name in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {name.replace("layers", "blocks2"): value for name, value in weights.items()},
        lambda weights: dict(list(weights.items())[:-2]),
    ],
    ids=["renamed", "cut short"],
)
def test_an_adapter_whose_keys_do_not_match_is_refused(tmp_path, capsys, change):
    make_trainer(tmp_path / "run", model=saved_start(tmp_path, "qwen3_vl"), lora_rank=2).train()
    rewrite(tmp_path / "run" / "adapter_model.safetensors", change)
    assert main(f"merge --model {tmp_path}/run --output_dir {tmp_path}/merged".split()) == 2
    assert ".lora_A." in capsys.readouterr().err.splitlines()[-1] and not (tmp_path / "merged").exists()


@pytest.mark.parametrize("name", ["{}/gone", "./gone", "runs/old/gone", "~/gone"])
def test_a_folder_that_does_not_exist_is_called_that(tmp_path, capsys, name):
    assert main(f"eval --model {name.format(tmp_path)} {DATA} --output_dir {tmp_path}/out".split()) == 2
    assert capsys.readouterr().err.endswith("there is no such folder\n")


def as_released(folder, family):
    """Qwen2.5-VL's config is flat, and both it and Qwen3-VL's have the rotary settings of transformers 4."""
    config = json.loads((folder / "config.json").read_text())
    text, rope = config["text_config"], config["text_config"]["rope_parameters"]
    if family != "qwen3_5":
        del text["rope_parameters"]
        text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    if family == "qwen2_5_vl":
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        config = config.pop("text_config") | config | {"torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    return config


def trained(folder, family, lora_rank):
    """The folders of whole models that a run leaves."""
    make_trainer(folder / "run", family, model=folder / "start", lora_rank=lora_rank).train()
    if not lora_rank:
        return [folder / "run", folder / "run" / "checkpoint-1"]
    assert main(f"merge --model {folder}/run --output_dir {folder}/merged".split()) == 0
    return [folder / "merged"]


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_the_base_configs_keys_are_kept(tmp_path, family, lora_rank):
    base = as_released(saved_start(tmp_path, family), family)
    for folder in trained(tmp_path, family, lora_rank):
        saved, text = json.loads((folder / "config.json").read_text()), base.get("text_config", base)
        assert base.keys() <= saved.keys() and saved.get("torch_dtype", "float32") == "float32"
        assert (saved["text_config"]["rope_theta"], saved["text_config"]["rope_scaling"]) == (100, text["rope_scaling"])
        now, before = (load_model(name).config.text_config.rope_parameters for name in (folder, tmp_path / "start"))
        assert now == before


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("shards", ["1GB", "100KB"])
def test_the_multi_token_prediction_head_is_kept(tmp_path, lora_rank, shards):
    model, head = load_model(start := saved_start(tmp_path, "qwen3_5")), {"mtp.fc.weight": torch.randn(4, 8).bfloat16()}
    (start / "model.safetensors").unlink()
    model.save_pretrained(start, state_dict=model.state_dict() | head, max_shard_size=shards)
    for folder in trained(tmp_path, "qwen3_5", lora_rank):
        assert torch.equal(load_file(folder / "model.safetensors")["mtp.fc.weight"], head["mtp.fc.weight"])


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_every_saved_file_follows_the_umask(tmp_path, lora_rank):
    saved_start(tmp_path, "qwen3_vl")
    before = os.umask(0o027)
    try:
        folders = [tmp_path / "run", *trained(tmp_path, "qwen3_vl", lora_rank)]
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for folder in folders for path in folder.rglob("*") if path.is_file()} == {
        0o640
    }
