"""What only the vLLM back end has, on a real engine. `test_rollout.py` holds the contract that it shares."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import set_seed

from polia import PoliaError, Row
from polia.cli import main
from tests import ROOT, reference, tiny, trainers
from tests.backends import DEVICE, Setup, disturb, long_prompt_setup
from tests.trainers import expected_gradient, logged
from vzero.cli import main as vzero_main

pytestmark = pytest.mark.vllm

EXAMPLES = ROOT / "examples"
ON_VLLM = "qwen2_5_vl", "vllm", DEVICE.type


def make_trainer(folder, **settings):
    return trainers.make_trainer(folder, rollout="vllm", use_cpu=DEVICE.type == "cpu", **settings)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="on a GPU, going to sleep clears the caches as well")
@pytest.mark.parametrize("reset", ["reset_prefix_cache", "reset_encoder_cache"])
def test_each_cache_reset_is_needed(reset, monkeypatch):
    setup = long_prompt_setup(*ON_VLLM)
    setup.generate()
    monkeypatch.setattr(setup.sampler._engine.llm_engine, reset, lambda *_: None)
    disturb(setup.model)
    try:
        assert setup.largest_gap(setup.generate()) > 0.01
    except RuntimeError as error:  # the scheduler counts on image features that the reload has dropped
        assert "Encoder cache miss" in str(error)


def test_an_engines_start_leaves_the_global_random_state_alone():
    """A resumed run starts its engine at a step where the unbroken run only wakes it."""
    setup, draws = Setup(*ON_VLLM), []
    for seed in (3, 3, 4):
        set_seed(seed)
        setup.generate()
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
    assert draws[0] == draws[1] != draws[2]


def test_an_engines_start_leaves_torchs_threads_alone(monkeypatch):
    """On a GPU it sets them to 1, for the whole process."""
    setup, threads = Setup(*ON_VLLM), torch.get_num_threads()
    start = setup.sampler._start
    monkeypatch.setattr(setup.sampler, "_start", lambda: (start(), torch.set_num_threads(threads + 1)))
    setup.generate()
    assert torch.get_num_threads() == threads
    assert setup.sampler._engine.llm_engine.vllm_config.scheduler_config.max_num_seqs == 256


def test_qwen3_5_agrees_in_bf16():
    """vLLM has no fp32 kernels for its linear attention."""
    setup = Setup("qwen3_5", "vllm", DEVICE.type, torch.bfloat16)
    setup.generate()
    disturb(setup.model)
    assert setup.largest_gap(setup.generate()) < 0.15


def test_the_engines_prompt_ids_are_checked_against_the_trainers():
    setup = Setup(*ON_VLLM)
    setup.prompts = tiny.encode_all(
        setup.encoder, [Row("?", (tiny.noise(*size),)) for size in [(1, 1), (332, 27), (2048, 9)]]
    )
    assert setup.largest_gap(setup.generate()) < 1e-4
    setup.prompts[0] = replace(setup.prompts[0], segment=setup.prompts[1].segment)
    with pytest.raises(PoliaError, match="prompt tokens that differ from the trainer's"):
        setup.generate()


@pytest.mark.parametrize("settings", [{"importance_cap": 1.1, "updates_per_batch": 2}, {"correct_mismatch": False}])
def test_a_mismatch_is_corrected_by_truncated_weights(tmp_path, settings):
    trainer = make_trainer(tmp_path, rows=trainers.ROWS * 2, group_size=16, **settings)
    # An engine that rounds, as in bf16 training, under a trainer that can be checked to 1e-5.
    trainer.sampler.backend._settings = replace(trainer.sampler.backend._settings, dtype=torch.bfloat16)
    trainer.train()
    assert logged(tmp_path)[0]["sampler_gap"] > 1e-3
    assert ("seconds/old_policy" in logged(tmp_path)[0]) == ("updates_per_batch" in settings)
    weights = trainer.recorder.weights
    for step, actual in enumerate(trainer.recorder.gradients):
        old, groups = weights[step - step % trainer.args.updates_per_batch], trainer.sampled[4 * step : 4 * step + 4]
        expected = expected_gradient(trainer, groups, current=weights[step], old=old, initial=weights[0])
        assert reference.relative_error(actual, expected) < 1e-5


def test_a_failed_sync_stops_the_run_before_any_update(tmp_path, monkeypatch):
    def zero_reward(completions, rows):
        return [0] * len(completions)

    trainer = make_trainer(tmp_path, rewards=[zero_reward], kl_coef=0)
    monkeypatch.setattr(trainer.sampler.backend, "_push_weights", lambda: None)
    with pytest.raises(PoliaError, match="the weight sync to vLLM has failed"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(("program", "command"), [(vzero_main, "prepare"), (main, "eval")], ids=["prepare", "eval"])
def test_a_saved_model_writes_the_same_on_both_back_ends(tmp_path, program, command):
    model, processor = trainers.boxy_model(wide=True)
    model.lm_head.weight.data[processor.tokenizer.eos_token_id] = 0
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    rows = [json.dumps({"image": str(path), "question": "?"}) for path in EXAMPLES.glob("photos/*.jpg")]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    for backend in ("vllm", "transformers"):
        flags = f"--model {tmp_path}/model --max_pixels 9216 --rollout {backend}"
        flags += f" --data {tmp_path}/rows.jsonl --max_completion_length 4 --output_dir {tmp_path / backend}"
        assert program([command, *flags.split()]) == 0
    ours, theirs = ((tmp_path / name / "progress.jsonl").read_text() for name in ("vllm", "transformers"))
    assert ours == theirs
    assert ours.count("\n") > 2


@pytest.mark.download
@pytest.mark.parametrize(
    ("program", "flags"),
    [
        (main, f"--data {EXAMPLES}/photos.jsonl --rewards {__file__}:place_reward"),
        (vzero_main, f"--data {EXAMPLES}/details.jsonl --teacher self --lora_rank 8 --max_pixels 262144"),
    ],
    ids=["polia", "vzero with LoRA"],
)
def test_smolvlm_trains_and_the_engine_follows(tmp_path, program, flags):
    flags += f" --model HuggingFaceTB/SmolVLM-256M-Instruct --output_dir {tmp_path} --rollout vllm --bf16 false"
    flags += " --max_steps 3 --group_size 4 --max_completion_length 12 --gradient_accumulation_steps 1"
    flags += " --learning_rate 1e-4 --freeze_vision --save_strategy no --eval_strategy no"
    assert program(["train", *flags.split()]) == 0
    steps = logged(tmp_path)[:3]
    assert all(step["grad_norm"] > 0 and step["sampler_gap"] < 1e-3 for step in steps)
    print([step["sampler_gap"] for step in steps])


def place_reward(completions, rows):
    """Never tied, so that every step moves the weights."""
    return list(range(len(completions)))
