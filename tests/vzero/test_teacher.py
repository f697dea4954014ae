import pytest
import torch

from polia import Row
from tests import tiny
from tests.vzero.trainers import whole_prompt
from vzero.teacher import Teacher


@pytest.mark.parametrize("family", tiny.PACKED + tiny.PLAIN)
def test_both_views_equal_separate_plain_forwards(family, device):
    model, processor = tiny.patched_model(family, device)
    plain, _ = tiny.make_model(family, device)
    teacher = Teacher(model, tiny.make_encoder(model, processor), (250, 251))
    rows = [Row("What is small?", (tiny.noise(120, 70),)), Row("Two?", (tiny.noise(64, 64), tiny.noise(70, 90)))]
    crops = [[tiny.noise(size, 60), tiny.noise(size + 1, 60).resize((size, 60))] for size in (61, 100)]
    groups = [[torch.randint(200, (length,)).tolist() for length in lengths] for lengths in ((5, 1, 70), (2, 9))]
    forwards = []
    model.get_decoder().register_forward_pre_hook(lambda *_: forwards.append(1))

    trees = [
        teacher.prompt(teacher.encoder.encode(row), views).followed_by(group)
        for row, views, group in zip(rows, crops, groups, strict=True)
    ]
    logprobs, hidden = teacher.score(trees)
    assert len(forwards) == (1 if family in tiny.PACKED else 4)
    assert not logprobs.requires_grad
    rollouts = [(row, pair, ids) for row, pair, group in zip(rows, crops, groups, strict=True) for ids in group]
    for index, (row, pair, ids) in enumerate(rollouts):
        expected = [
            tiny.plain_logprobs(plain, [whole_prompt(processor, row, crop, thinking=None)], ids, 1, (250, 251))
            for crop in pair
        ]
        torch.testing.assert_close(logprobs[:, index, : len(ids)], torch.stack(expected), rtol=0, atol=1e-4)
        first = model.lm_head(hidden[index, 0]).index_fill(0, torch.tensor([250, 251], device=device), -torch.inf)
        assert first.log_softmax(0)[ids[0]].item() == pytest.approx(expected[0][0].item(), abs=1e-4)
    assert (logprobs[0] - logprobs[1]).abs().max() > 1e-3
