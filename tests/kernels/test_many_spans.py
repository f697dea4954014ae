import torch

from polia_kernels import Spans, policy_loss
from tests.kernels.memory import peak_bytes


def test_memory_does_not_grow_with_spans_times_tokens(device):
    count, length = 1_000, 8_000
    starts = torch.arange(count, device=device) * 8
    spans = Spans(torch.zeros_like(starts), starts, starts + 4, torch.ones(count, device=device))
    logits, token_ids = torch.zeros(1, length, 2, device=device), starts.new_zeros(1, length)
    arguments, losses = (logits, token_ids, token_ids == 0, torch.zeros(1, device=device)), []
    assert peak_bytes(lambda: losses.append(policy_loss(*arguments, spans=spans).loss), device) < 10e6
    assert losses == [-0.5]
