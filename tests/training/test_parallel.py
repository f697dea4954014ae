"""Two CPU ranks, under torchrun, against one process that is given the same rollouts."""

import json

import pytest
import torch
from transformers import TrainerCallback

from polia.models.loading import load_model
from polia.report.samples import read_snapshots
from polia.rollout.transformers_backend import TransformersRollout
from tests import ranks, trainers
from tests.reference import relative_error
from tests.torchrun import torchrun
from tests.trainers import logged

CASES = [case for case in ranks.CASES if case != "vllm"]


def launch(folder, cases, on_gpu=False):
    done = torchrun("tests.ranks", folder, *cases, on_gpu=on_gpu)
    assert done.returncode == 0, done.stderr[-8000:]
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("ranks"), CASES)


class SameWeights(TrainerCallback):
    """Starts each step where the two ranks did. Otherwise one step's rounding grows tenfold in the next."""

    def __init__(self, weights):
        self._weights = weights

    def on_step_end(self, args, state, control, model, **_):
        for weights in self._weights[state.global_step :][:1]:
            torch.testing.assert_close(model.state_dict(), weights)
            model.load_state_dict(weights)


def results(runs, name):
    return [torch.load(runs / f"{name}-{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_gradients_of_one(runs, case, mode, tmp_path, monkeypatch):
    first, second = results(runs, f"{case}-{mode}")
    completions = first["completions"] | second["completions"]
    assert len(completions) == len(first["completions"]) + len(second["completions"])
    alone = ranks.make_trainer(tmp_path, case, 1, micro_batch_tokens=10_000)
    alone.add_callback(SameWeights(first["weights_by_step"]))
    with monkeypatch.context() as patch:
        patch.setattr(
            TransformersRollout, "generate", lambda _, prompts, *__: [completions[x.row.question] for x in prompts]
        )
        alone.train()

    assert len(alone.recorder.gradients) == 3
    for own, other, expected in zip(first["gradients"], second["gradients"], alone.recorder.gradients, strict=True):
        assert torch.equal(own, other)
        assert relative_error(own, expected) < 1e-5
    assert first["micro_batches"][2] > second["micro_batches"][2] == 0
    if "micro_batch_tokens" in ranks.CASES[case][1]:
        assert 0 < first["micro_batches"][0] != second["micro_batches"][0] > 0
    shown = {group.question for groups in read_snapshots(runs / f"{case}-{mode}")[0].values() for group in groups}
    assert shown <= first["completions"].keys() and bool(shown) == bool(completions)
    assert (runs / f"{case}-{mode}" / "_report.html").is_file()
    total = sum(weight.numel() for weight in alone.model.parameters())
    assert first["held"] + second["held"] == (total if mode == "fsdp" else 2 * total)

    def figures(line):
        return {name: value for name, value in line.items() if "seconds" not in name and name != "decode_steps"}

    for line, expected in zip(logged(runs / f"{case}-{mode}")[:3], logged(tmp_path), strict=False):
        assert figures(line) == pytest.approx(figures(expected), rel=1e-4, abs=1e-5)
    assert figures(first["evaluation"]) == pytest.approx(figures(alone.evaluate(trainers.ROWS[:3])))
    if "lora" not in case:
        torch.testing.assert_close(load_model(runs / f"{case}-{mode}").state_dict(), first["weights"], rtol=0, atol=0)


def test_a_sharded_run_resumes_bit_for_bit(runs):
    (unbroken, _), (resumed, _) = results(runs, "unbroken"), results(runs, "resumed")
    assert len(resumed["gradients"]) == 1
    torch.testing.assert_close(resumed["weights"], unbroken["weights"], rtol=0, atol=0)


def test_ranks_round_their_bf16_weights_alike(runs):
    first, second = results(runs, "bf16-weights")
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not all(map(torch.equal, first["weights"].values(), first["weights_by_step"][0].values()))


def test_groups_in_flight_are_trained_on_once_whatever_the_ranks_that_resume(runs, tmp_path):
    unbroken, resumed = results(runs, "stale"), results(runs, "stale-resumed")
    every = sorted(row["question"] for row in ranks.POLIA_ROWS)
    assert sorted(unbroken[0]["trained"] + unbroken[1]["trained"]) == every
    torch.testing.assert_close(resumed[0]["weights"], unbroken[0]["weights"], rtol=0, atol=0)
    alone = ranks.make_trainer(tmp_path, "polia", 1, max_staleness=2, max_completion_length=40)
    alone.train(str(runs / "stale" / "checkpoint-1"))
    first_step = [question for rank in unbroken for question in rank["trained"][:2]]
    assert sorted(first_step + [group[0].prompt.row.question for group in alone.sampled]) == every


def test_one_process_takes_over_a_sharded_checkpoint(runs, tmp_path):
    checkpoint = runs / "unbroken" / "checkpoint-2"
    alone = ranks.make_trainer(tmp_path, "vzero-exact", 1, optim="adamw_torch_fused", learning_rate=1e-3, bf16=True)
    alone.train(str(checkpoint))
    torch.testing.assert_close(alone.recorder.weights[0], load_model(checkpoint).state_dict(), rtol=0, atol=0)
    assert {int(state["step"]) for state in alone.optimizer.state.values()} == {3}
    assert all(state["exp_avg"].shape == weight.shape for weight, state in alone.optimizer.state.items())


def test_under_bf16_the_sharded_reference_starts_equal_to_the_policy(runs):
    first, second, *_ = logged(runs / "lora-bf16")
    assert first["kl"] < 1e-9 < second["kl"]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["polia", "vzero-exact"])
def test_sharding_on_one_gpu_changes_no_gradient(tmp_path, case):
    launch(tmp_path, [case], on_gpu=True)
    plain, sharded = (torch.load(tmp_path / f"{case}-{mode}-0.pt", weights_only=False) for mode in ("ddp", "fsdp"))
    for own, expected in zip(sharded["gradients"], plain["gradients"], strict=True):
        assert relative_error(own, expected) < 1e-5


@pytest.mark.vllm
@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks run on the CPU, which needs a CPU build of vLLM")
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_each_rank_has_one_engine_that_follows_the_policy(tmp_path, mode):
    with pytest.raises(AssertionError, match="only one trainer in a program can use vLLM"):
        launch(tmp_path, [f"vllm:{mode}", f"vllm:{'ddp' if mode == 'fsdp' else 'fsdp'}"])
    steps = logged(tmp_path / f"vllm-{mode}")[:3]
    assert max(step["sampler_gap"] for step in steps) < 1e-5 < steps[2]["kl"]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    return folder, torchrun("tests.stopped_ranks", folder)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize(("cause", "errors"), [("signal", ["SystemExit"] * 2), ("reward", ["PoliaError", "KeyError"])])
def test_what_stops_one_rank_saves_both_and_the_run_goes_on_unchanged(stopped, mode, cause, errors):
    folder, done = stopped
    run = folder / f"{mode}-{cause}"
    assert [(run / f"error-{rank}").read_text() for rank in range(2)] == errors, done.stderr[-8000:]
    assert json.loads((run / "checkpoint-1" / "run.json").read_text())["reason"] == "stop"
    assert (run / "model.safetensors").read_bytes() == (folder / f"{mode}-none" / "model.safetensors").read_bytes()


def test_sharded_ranks_save_when_ones_logger_fails(stopped):
    assert (stopped[0] / "fsdp-logger" / "error-1").is_file()
    assert (stopped[0] / "fsdp-logger" / "checkpoint-1" / "model.safetensors").is_file()


def test_a_rank_that_fails_in_backward_saves_by_itself(stopped):
    folder, done = stopped
    assert done.returncode and "--resume_from_checkpoint latest" in done.stderr
    assert [path.name for path in (folder / "backward").glob("checkpoint-*")] == ["checkpoint-1"]
    saved, expected = (folder / name / "checkpoint-1" / "model.safetensors" for name in ("backward", "ddp-signal"))
    assert saved.read_bytes() == expected.read_bytes()
    assert ranks.make_trainer(folder / "backward", "polia", 1).train("latest").global_step == 3
