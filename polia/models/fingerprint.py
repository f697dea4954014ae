"""Tells models apart."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from transformers.utils import cached_file

_SAMPLED_PER_WEIGHT = 1024
_MODEL_FILES = ("*.safetensors", "*model*.bin", "*config.json", "chat_template.*")


def fingerprint(model: nn.Module, precision: torch.dtype = torch.float32) -> str:
    """Of a model that is not sharded. It reads only the start of each weight."""
    # Of a 4-bit weight, its blocks' scales, which no device rounds in a way of its own.
    weights = (getattr(getattr(weight, "quant_state", None), "absmax", weight) for weight in model.parameters())
    starts = [weight.detach().flatten()[:_SAMPLED_PER_WEIGHT].to(precision).float() for weight in weights]
    return hashlib.sha256(torch.cat(starts).cpu().numpy().tobytes()).hexdigest()


def files_digest(name: str | Path) -> str:
    """Of a model that is not loaded yet: a hub id with its revision, or all of a folder's weights."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        # The hub's cache names a file's folder after the revision.
        adapter = cached_file(str(name), "adapter_config.json", _raise_exceptions_for_missing_entries=False)
        return f"{name}@{Path(adapter or cached_file(str(name), 'config.json')).parent.name}"

    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as pool:
        digests = pool.map(digest, sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern)))
        return hashlib.sha256(b"".join(digests)).hexdigest()
