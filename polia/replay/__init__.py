"""Hidden states for sampled completions, with shared prefixes run once."""

from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedModel

from ..models.families import can_pack
from ..segments import Segment
from .packed import packed_replay
from .plain import plain_replay


def replay(model: PreTrainedModel, trees: Sequence[Segment]) -> Tensor:
    """[B, T, H]: entry [b, t] predicts token t of leaf b. Beyond a leaf's end the states mean nothing."""
    return packed_replay(model, trees) if can_pack(model.config) else plain_replay(model, trees)
