"""Top-p, dynamic sampling, a warm start's own completions, and the warnings on boxes."""

from types import SimpleNamespace

import pytest
import torch
from transformers import TopPLogitsWarper

from polia import PoliaConfig, PoliaError, WarmupConfig, WarmupTrainer
from polia.method.watches import BoxWatch
from polia_kernels.nucleus import nucleus_logprobs
from tests import reference, tiny
from tests.trainers import ROWS, expected_gradient, length_reward, logged, make_trainer


@pytest.mark.parametrize("top_p", [0.3, 0.999])
def test_nucleus_logprobs_and_their_gradients_are_transformers(device, top_p):
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 5, 8), (900, 8), (900,))]
    logits = torch.nn.functional.linear(*leaves).flatten(0, 1).double() / 2
    nucleus = TopPLogitsWarper(top_p)(None, logits).log_softmax(dim=1)
    token_ids, mask = nucleus.exp().multinomial(1).view(3, 5), torch.rand(3, 5, device=device) > 0.2
    expected, weights = nucleus.gather(1, token_ids.view(-1, 1)).view(3, 5) * mask, torch.randn(3, 5, device=device)
    own, _ = nucleus_logprobs(*leaves[:2], token_ids, mask, bias=leaves[2], top_p=top_p, temperature=2.0)
    assert reference.relative_error(own, expected) < 1e-6
    for pair in zip(*(torch.autograd.grad((x * weights).sum(), leaves) for x in (own, expected)), strict=True):
        assert reference.relative_error(*pair) < 1e-5


def test_with_top_p_the_sampler_and_the_loss_use_the_nucleus(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path, top_p=0.7, max_steps=1)
    trainer.train()
    assert logged(tmp_path)[0]["sampler_gap"] < 1e-5

    def in_nucleus(model, segments, token_ids, temperature, excluded):
        logits = tiny.plain_logits(model, segments, token_ids).index_fill(1, torch.tensor(excluded), -torch.inf)
        return TopPLogitsWarper(0.7)(None, logits).log_softmax(dim=1)[range(len(token_ids)), token_ids]

    monkeypatch.setattr(tiny, "plain_logprobs", in_nucleus)
    weights = dict.fromkeys(("current", "old", "initial"), trainer.recorder.weights[0])
    expected = expected_gradient(trainer, trainer.sampled, **weights)
    assert reference.relative_error(trainer.recorder.gradients[0], expected) < 1e-5


@pytest.mark.parametrize("aggregation", ["sequence_mean", "constant"])
def test_dynamic_sampling_replaces_the_groups_with_no_advantage(tmp_path, aggregation):
    def tied_without_image(completions, rows):
        return [score * bool(row.images) for score, row in zip(length_reward(completions, rows), rows, strict=True)]

    settings = {"dynamic_sampling": 8, "max_steps": 1, "aggregation": aggregation}
    trainer = make_trainer(tmp_path, rewards=[tied_without_image], **settings)
    trainer.train()
    live, line = [group for group in trainer.sampled if group[0].prompt.row.images], logged(tmp_path)[0]
    assert len(live) == len(ROWS) and line["resampled_groups"] == len(trainer.sampled) - len(ROWS) > 0
    assert line["no_signal_share"] == 0.25  # of the first draw
    expected = expected_gradient(
        trainer, live, **dict.fromkeys(("current", "old", "initial"), trainer.recorder.weights[0])
    )
    assert reference.relative_error(trainer.recorder.gradients[0], expected) < 1e-5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_type": "dapo", "aggregation": "constant"}, "means aggregation token_mean"),
        ({"loss_type": "cispo", "clip_low": 0.1}, "clip_low has no effect"),
        ({"top_p": 0.9, "entropy_coef": 0.1}, "entropy_coef does not work with top_p"),
        ({"dynamic_sampling": 1, "max_staleness": 1}, "does not work with max_staleness"),
        ({"log_completions": True}, "unless report_to has"),
    ],
)
def test_options_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(PoliaError, match=message):
        PoliaConfig("out", **settings)


def test_a_warm_start_fits_a_rows_own_completion(tmp_path):
    model, processor = tiny.make_model()
    reply = "<think>Two cups.</think><answer>2</answer>"
    chat = [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": reply}]
    rows = [{"question": "How many?", "completion": reply}, {"messages": chat}]
    config = WarmupConfig(str(tmp_path), max_steps=1, eval_share=0, use_cpu=True, learning_rate=0)
    trainer = WarmupTrainer(model, config, rows, processing_class=processor)
    trainer.train()
    token_ids = [*processor.tokenizer.encode(reply), processor.tokenizer.eos_token_id]
    expected = -tiny.plain_logprobs(model, [trainer.rows.prompt(0).segment], token_ids).mean()
    assert logged(tmp_path)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ({"boxes": 0.0, "matched_boxes": 0.0, "iou": 0.0}, "writes hardly any"),
        ({"boxes": 2.0, "matched_boxes": 0.0, "iou": 0.02}, "Check box_frame"),
        ({"boxes": 2.0, "matched_boxes": 0.01, "iou": 0.3}, "too rough (IoU 0.30) for match_iou 0.5"),
        ({"boxes": 30.0, "matched_boxes": 2.0, "iou": 0.3}, "write 30.0 boxes where the rows have 2.0"),
        ({"boxes": 3.0, "matched_boxes": 1.0, "iou": 0.5}, None),
    ],
)
def test_the_log_says_once_why_boxes_are_not_learned(line, warning, caplog):
    watch, args = BoxWatch(), SimpleNamespace(omega=1, penalty_per_box=0, match_iou=0.5)
    watch.on_train_begin()
    for _ in range(30):
        watch.on_log(args, None, None, line | {"true_boxes": 2.0})
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)
