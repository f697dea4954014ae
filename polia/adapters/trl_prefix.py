"""Runs each distinct prompt of a batch of TRL's once: to sample from it, and to replay its completions."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from ..data.rows import Row
from ..models.prompts import Prompt
from ..replay import replay
from ..rollout.interface import Partial, PartialGroup, Sampling
from ..rollout.transformers_backend import TransformersRollout
from ..segments import Images, Segment


def alike_inputs(first: Any, second: Any) -> bool:
    """`==` for prompts and images, which may hold arrays."""
    match first, second:
        case dict(), dict():
            return first.keys() == second.keys() and all(alike_inputs(first[name], second[name]) for name in first)
        case list(), list():
            return len(first) == len(second) and all(map(alike_inputs, first, second))
        case (np.ndarray() | Tensor(), _) | (_, np.ndarray() | Tensor()):
            return first is second or np.array_equal(first, second)
    return first is second or first == second


class SharedPrompts:
    def __init__(self, image_inputs: Callable[[list[Any], Tensor], dict[str, Tensor]]) -> None:
        """`image_inputs` is TRL's own call to the processor."""
        self._image_inputs = image_inputs
        self._known: dict[tuple[int, ...], list[tuple[list[Any], Segment]]] = defaultdict(list)

    def clear(self) -> None:
        self._known.clear()

    def _segment(self, token_ids: Sequence[int], images: list[Any]) -> Segment:
        alike = self._known[tuple(token_ids)]
        if segment := next((segment for own, segment in alike if alike_inputs(own, images)), None):
            return segment
        ids = torch.tensor(token_ids)
        tensors = {name: x.cpu() for name, x in self._image_inputs([images], ids[None]).items()}
        types = {name: tensors.pop(name) for name in list(tensors) if name.endswith("type_ids")}
        alike.append((images, Segment(ids, Images(tensors), types)))
        return alike[-1][1]

    def grouped(self, prompts: Sequence[Sequence[int]], images: Sequence[Any] | None) -> dict[Segment, list[int]]:
        """Each distinct prompt, with the rows that have it."""
        groups = defaultdict(list)
        for row, token_ids in enumerate(prompts):
            groups[self._segment(token_ids, list(images[row] or ()) if images else [])].append(row)
        return groups

    def replayer(
        self, input_ids: Tensor, attention_mask: Tensor, width: int, images: Sequence[Any] | None
    ) -> Callable[[PreTrainedModel], Tensor]:
        """Gives the states [B, width, H] that predict each row's last `width` tokens, which are its completion."""
        rows = list(zip(input_ids.cpu(), attention_mask.bool().cpu(), strict=True))
        prompts = [ids[:-width][mask[:-width]].tolist() for ids, mask in rows]
        completions = [ids[-width:][mask[-width:]].tolist() for ids, mask in rows]
        groups = self.grouped(prompts, images)
        # A masked completion gets one token, so that every micro-batch has a graph.
        trees = [x.followed_by(completions[row] or [0] for row in members) for x, members in groups.items()]
        order = torch.tensor([row for members in groups.values() for row in members]).argsort()

        def states(model: PreTrainedModel) -> Tensor:
            hidden = replay(model, trees)[order.to(input_ids.device)]
            return pad(hidden, (0, 0, 0, width - hidden.shape[1]))

        return states

    def sample(
        self, backend: TransformersRollout, prompts: list[list[int]], images: Sequence[Any] | None, sampling: Sampling
    ) -> list[list[int]]:
        rollouts = [Partial(key, sampling.max_tokens) for key in torch.randint(2**62, (len(prompts),)).tolist()]
        groups = [
            PartialGroup(Prompt(Row(""), segment, (1, 1), (1, 1)), [rollouts[row] for row in members])
            for segment, members in self.grouped(prompts, images).items()
        ]
        backend.extend(groups, sampling, lambda _: None)
        return [rollout.token_ids for rollout in rollouts]


def regrouped(batch: dict[str, Any], micro_batches: list[list[int]], steps: list[Any]) -> list[dict[str, Any]]:
    """TRL shuffles rollouts into micro-batches. Among those with equal `steps`, this puts each group together again."""
    pools: dict[Any, list[int]] = defaultdict(list)
    for rows, step in zip(micro_batches, steps, strict=True):
        pools[step] += rows
    queues = {step: iter(sorted(rows)) for step, rows in pools.items()}

    def part(value: Any, rows: list[int]) -> Any:
        if isinstance(value, Tensor):
            return value[rows] if value.dim() else value
        return value if value is None else [value[row] for row in rows]

    chosen = ([next(queues[step]) for _ in rows] for rows, step in zip(micro_batches, steps, strict=True))
    return [{name: part(value, rows) for name, value in batch.items()} for rows in chosen]
