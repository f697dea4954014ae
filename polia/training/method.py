"""What a training method decides. The trainer does the rest."""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, TrainerState

from polia_kernels import LossOutput

from ..data.images import Size
from ..data.rows import Row
from ..data.sources import Rows
from ..models.prompts import Prompt, PromptEncoder
from ..planning.job import AuxJob
from ..planning.shapes import Shape
from ..report.samples import Group
from ..rollout.reading import Rollout
from ..rollout.sampler import Sampler
from .batches import Batch


class AuxModel(NamedTuple):
    """Another model that the loss depends on. A resume must bring the same one."""

    model: PreTrainedModel
    is_ema: bool = False  # then checkpoints hold its weights


class Method:
    """Only `loss` has no default. The methods are in the order of their first call."""

    # Otherwise nothing is sampled: `prepare` leaves the token ids to learn in `Prompt.prepared`.
    on_policy = True
    # Whether `loss` takes the log-probs of the old policy and of the sampler.
    has_ratio = True
    # The log's name for the time in `score`. With None, `score` is not called.
    aux_phase: str | None = None
    unscored: tuple[str, ...] = ()  # metrics that mean nothing here

    def __init__(self, args: Any) -> None:
        self.args = args
        self.settings: dict[str, Any] = {}  # for the run's record, beyond `args`

    def set_encoder(self, encoder: PromptEncoder, config: PreTrainedConfig) -> None:
        self.encoder = encoder

    def read_rows(self, rows: Rows) -> Rows:
        """The training rows, as this method reads them."""
        return rows

    def check_row(self, row: Row, sizes: list[Size]) -> int | None:
        """Raises PoliaError for a training row that it cannot learn from. May return a longer prompt's length."""

    def plan_aux(self, policy: Shape) -> AuxJob | None:
        """What runs in `aux_phase`, for the memory plan. No weights are loaded yet."""
        return None

    def make_aux_models(self, policy: PreTrainedModel, sampler: Sampler) -> dict[str, AuxModel]:
        """By name. They and the policy are then placed, or sharded."""
        return {}

    def begin(self, state: TrainerState) -> None:
        """A run starts or resumes."""

    def prepare(self, prompt: Prompt, rng: Random) -> Prompt:
        """Runs ahead of the step, off the main thread."""
        return prompt

    def start_rewards(self, group: Callable[[], list[Rollout]]) -> None:
        """A group has finished while others are still sampled. This must not wait."""

    def reward(self, batches: list[Batch]) -> None:
        """Fills in the `scores` that need no model and no other rank. A rank may have no batches."""

    def score(self, batches: list[Batch]) -> None:
        """Fills in the `scores` that come from the aux models."""

    def shown_groups(self, batch: Batch) -> Iterator[Group]:
        return iter(())

    def loss(self, hidden: Tensor, arguments: dict[str, Any]) -> LossOutput:
        """Of a micro-batch's states [B, T, H]. `arguments` are the fused losses' own, with its part of `scores`."""
        raise NotImplementedError

    def after_step(self, policy: PreTrainedModel) -> None:
        """Follows each optimiser step."""
