"""V-Zero: the student imitates a teacher that sees the evidence, most where the evidence mattered."""

import copy
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback

from polia.data.images import Size
from polia.data.rows import Row
from polia.data.sources import RowSource, load_rows
from polia.errors import PoliaError
from polia.models import loading, vocabulary
from polia.models.families import family_of
from polia.models.fingerprint import fingerprint
from polia.models.prompts import PromptEncoder
from polia.models.sharding import full_tensor
from polia.models.storage import restore_weights, save_weights
from polia.replay.tree import Segment
from polia.report.samples import Group
from polia.scoring.reading import Rollout
from polia.training.rollout_trainer import Batch, RolloutTrainer
from polia.training.snapshots import make_picture, make_sample, row_pictures
from polia_kernels import LossOutput, evidence_gate, evidence_scores, linear_distill_loss, linear_reverse_kl

from .config import VZeroConfig
from .teacher import AFTER_CROP, BEFORE_CROP, Teacher, check_same_tokenizer
from .views import check_views, crop_size, make_views

_TEACHER_FOLDER = "teacher"
_GAP_LEGEND = (
    "Tokens are coloured by their evidence gap: the teacher's log-prob with the positive crop, less that with the "
    "negative one. The gate weighs the loss, from 0 to 2."
)
_UNGATED_LEGEND = (
    "The gate is off, so there is no negative crop and no evidence gap. "
    "Tokens are coloured by the teacher's log-prob with the crop, less the student's."
)


class VZeroTrainer(RolloutTrainer):
    """Trains a vision-language model with V-Zero. The training rows' answers are never read.

    Args:
        teacher: a hub id, a folder, a loaded model, or "self" for a copy of the student.
        teacher_processor: needed only for a teacher that was not loaded from a folder or the hub.

    The other arguments are those of `PoliaTrainer`, less the rewards.
    """

    def __init__(
        self,
        model: str | Path | PreTrainedModel,
        args: VZeroConfig,
        train_dataset: RowSource,
        eval_dataset: RowSource | None = None,
        *,
        teacher: str | Path | PreTrainedModel,
        teacher_processor: Any = None,
        processing_class: Any = None,
        **options: Any,
    ) -> None:
        own_teacher = teacher == "self"
        if teacher is model and not isinstance(model, str | Path):
            raise PoliaError('the teacher would change with the student; for a frozen copy, pass teacher="self"')
        if args.teacher_decay is not None and not own_teacher:
            raise PoliaError("teacher_decay needs the teacher to be `self`")
        if own_teacher and teacher_processor is not None:
            raise PoliaError("teacher_processor has no effect when the teacher is `self`")
        config, processor = loading.config_and_processor(model, processing_class)
        self._student_family = family_of(config)
        self._teacher_parts = None if own_teacher else loading.config_and_processor(teacher, teacher_processor)
        if self._teacher_parts:
            check_same_tokenizer(processor.tokenizer, self._teacher_parts[1].tokenizer)
        self._negative = None if args.gate == "off" else args.negative
        self._views = 1 if self._negative is None else 2
        self._teacher_source = teacher
        self._objective = args.objective()
        rows = load_rows(train_dataset).without("answer")
        super().__init__(model, args, rows, eval_dataset, processing_class=processor, **options)
        if args.negative != VZeroConfig.negative and all(row.negative_crop is not None for row in self.train_dataset):
            raise PoliaError("negative has no effect, since every row brings its own negative crop")

        if args.teacher_decay is not None:
            self.add_callback(_EmaUpdate(self.teacher, args.teacher_decay))

    @cached_property
    def _teacher_encoder(self) -> PromptEncoder:
        """Prompts the teacher as the student is prompted."""
        if self._teacher_parts is None:
            return self.encoder
        (config, processor), settings = self._teacher_parts, self.encoder.settings
        if family_of(config).limit_pixels is not self._student_family.limit_pixels:
            settings = replace(settings, min_pixels=None, max_pixels=None)
        return PromptEncoder(copy.deepcopy(processor), config, settings, self.args.method_prompt)

    def make_aux_models(self, policy: PreTrainedModel) -> list[PreTrainedModel]:
        decay = self.args.teacher_decay
        self.teacher = self._copy_student(policy) if self._teacher_parts is None else self._load_teacher(policy)
        self.aux_models["teacher"] = fingerprint(self.teacher.model) if decay is None else "moving average"
        return [self.teacher.model]

    def _copy_student(self, student: PreTrainedModel) -> Teacher:
        # An EMA takes steps that are too small for half precision.
        dtype = self.args.compute_dtype if self.args.teacher_decay is None else torch.float32
        return Teacher(loading.frozen_copy(student, dtype), self.encoder, self.excluded_ids)

    def _load_teacher(self, student: PreTrainedModel) -> Teacher:
        source = self._teacher_source
        model = loading.load_model(source, self.args.compute_dtype) if isinstance(source, str | Path) else source
        model.eval().requires_grad_(False)
        loading.check_head(model)
        # Neither model may meet an id that the other cannot take.
        excluded = {*self.excluded_ids, *vocabulary.excluded_ids(model, self._teacher_encoder.processor)}
        self.excluded_ids, for_teacher = (
            tuple(sorted(token for token in excluded if token < one.get_output_embeddings().out_features))
            for one in (student, model)
        )
        return Teacher(model, self._teacher_encoder, for_teacher)

    @property
    def has_ratio(self) -> bool:
        return self.args.loss == "sampled"

    def rollout_metrics(self, rollouts: list[Rollout]) -> dict[str, list[float]]:
        # The student is not asked for boxes.
        return {name: values for name, values in super().rollout_metrics(rollouts).items() if name != "iou"}

    def check_training_row(self, row: Row, sizes: list[Size]) -> None:
        super().check_training_row(row, sizes)
        check_views(row, self._negative)
        branch = BEFORE_CROP, crop_size(row, sizes), AFTER_CROP
        self._teacher_encoder.check_length(row, sizes, self.args.max_prompt_length, branch)

    def score(self, batches: list[Batch]) -> None:
        rng = random.Random(f"views {self.args.seed} {self.state.global_step}")
        with self.without_gradients(self.teacher.model, self._views) as run:
            for batch in batches:
                with self.meter.timing("views"):
                    rows = [group[0].prompt.row for group in batch.groups]
                    crops = [make_views(row, self._negative, rng) for row in rows]
                    prompts = [self.teacher.prompt(row, own) for row, own in zip(rows, crops, strict=True)]
                with self.meter.timing("teacher"):
                    logprobs = self._teacher_forward(run, prompts, batch)
                with self.meter.timing("score"):
                    gate = batch.scores["gate"] = self._gate(logprobs, batch)
                    batch.has_gradient = (gate.sum(dim=1) if gate.dim() == 2 else gate).bool().tolist()
                self.snapshots.offer(self.state.global_step, self._shown_groups(batch, crops, logprobs))
        if self.args.loss == "exact":
            head = self.teacher.model.get_output_embeddings()
            self._teacher_head: dict[str, Any] = {
                f"teacher_{name}": full_tensor(weight) for name, weight in head.named_parameters()
            }

    def _teacher_forward(self, run: Callable[..., Any], prompts: list[Segment], batch: Batch) -> Tensor:
        """Returns the log-probs [views, B, T], and adds what the loss needs of the positive view to the scores."""
        model, shape = self.teacher.model, batch.mask.shape
        logprobs, exact = torch.zeros((self._views, *shape), device=batch.mask.device), self.args.loss == "exact"
        if exact:
            size = model.get_output_embeddings().in_features
            batch.scores["teacher_hidden"] = logprobs.new_zeros((*shape, size), dtype=self._teacher_dtype)
        else:
            batch.scores["teacher_logprobs"] = logprobs[0]
        for micro_batch in self.split_micro_batches(model, prompts, batch.completions, self._views):
            scores = run(partial(self.teacher.score, micro_batch.trees))
            micro_batch.store(scores.logprobs.movedim(0, 2), logprobs.movedim(0, 2))
            if exact:
                micro_batch.store(scores.hidden, batch.scores["teacher_hidden"])
        return logprobs

    @property
    def _teacher_dtype(self) -> torch.dtype:
        half = self.args.compute_dtype != torch.float32
        return self.args.compute_dtype if half else self.teacher.model.get_output_embeddings().weight.dtype

    def _gate(self, logprobs: Tensor, batch: Batch) -> Tensor:
        args, mask = self.args, batch.mask
        if args.gate == "off":
            return torch.ones(len(mask), device=mask.device)
        positive, negative = logprobs
        scored = mask.any(dim=1)
        # A masked rollout gets an id that no real group has, which keeps it out of its group's statistics.
        group_ids = torch.where(scored, torch.arange(len(mask), device=mask.device) // args.group_size, -1)
        per_token = args.gate == "token"
        gate = evidence_gate(
            positive, negative, mask, group_ids, alpha=args.alpha, gamma=args.gamma, per_token=per_token
        )
        weights = gate[mask if per_token else scored]
        metrics = {
            "evidence_score": evidence_scores(positive, negative, mask, gamma=args.gamma)[scored],
            "gate_spread": (weights - 1).abs(),
        }
        for name, values in metrics.items():
            self.meter.add(name, values.sum() / max(len(values), 1), len(values))
        return gate

    def _shown_groups(self, batch: Batch, crops: list[list[Image.Image]], logprobs: Tensor) -> Iterator[Group]:
        gate, mask, gated = batch.scores["gate"], batch.mask, self.args.gate != "off"
        metrics, token_values = {}, {"teacher less student": logprobs[0] - batch.sampler_logprobs}
        if gated:
            positive, negative = logprobs
            metrics, token_values = {"gate": gate}, {"gap": positive - negative}
            if gate.dim() == 2:
                metrics, token_values["gate"] = {"mean gate": (gate * mask).sum(dim=1) / mask.sum(dim=1)}, gate
            metrics["evidence score"] = evidence_scores(positive, negative, mask, gamma=self.args.gamma)
        rows = iter(range(len(mask)))
        for group, own_crops in zip(batch.groups, crops, strict=True):
            samples = []
            for rollout, index in zip(group, rows, strict=False):
                masked = self.is_masked(rollout)
                own_metrics = {name: math.nan if masked else float(x[index]) for name, x in metrics.items()}
                own_values = {name: x[index].tolist() for name, x in token_values.items()}
                samples.append(make_sample(rollout, self.encoder.vocabulary, own_metrics, own_values, masked=masked))
            row = group[0].prompt.row
            pictures = [*row_pictures(row), *map(make_picture, ("Positive crop", "Negative crop"), own_crops)]
            yield Group(row.question, None, pictures, _GAP_LEGEND if gated else _UNGATED_LEGEND, samples)

    def fused_loss(self, hidden: Tensor, arguments: dict[str, Any]) -> LossOutput:
        if self.args.loss == "sampled":
            output = linear_distill_loss(hidden, **arguments, objective=self._objective)
        else:
            output = linear_reverse_kl(
                hidden, **arguments, **self._teacher_head, aggregation=self._objective.aggregation
            )
        output.metrics["reverse_kl"] = output.metrics.pop("kl")
        return output

    def save_aux_models(self, checkpoint: Path) -> None:
        super().save_aux_models(checkpoint)
        if self.args.teacher_decay is not None:
            save_weights(self.teacher.model, checkpoint / _TEACHER_FOLDER, write=self.args.should_save)

    def load_aux_models(self, checkpoint: Path) -> None:
        super().load_aux_models(checkpoint)
        if self.args.teacher_decay is not None:
            restore_weights(self.teacher.model, checkpoint / _TEACHER_FOLDER)


class _EmaUpdate(TrainerCallback):
    def __init__(self, teacher: Teacher, decay: float) -> None:
        self._teacher = teacher
        self._decay = decay

    def on_step_end(self, *_: Any, model: PreTrainedModel, **__: Any) -> None:
        self._teacher.ema_update(model, self._decay)
