"""Tells models apart without reading all their weights."""

import hashlib

import torch
from torch import nn

_SAMPLED_PER_WEIGHT = 1024


def fingerprint(model: nn.Module, precision: torch.dtype = torch.float32) -> str:
    """Of a model that is not sharded."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().flatten()[:_SAMPLED_PER_WEIGHT].to(precision).float().cpu().numpy().tobytes())
    return digest.hexdigest()
