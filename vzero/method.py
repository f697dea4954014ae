"""V-Zero: the student imitates a teacher that sees the evidence, most where the evidence mattered."""

import copy
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from polia.data.images import Size
from polia.data.rows import Row
from polia.data.sources import Rows
from polia.errors import PoliaError
from polia.models import loading, vocabulary
from polia.models.families import family_of
from polia.models.prompts import Prompt, PromptEncoder
from polia.models.quantization import bits_of
from polia.models.sharding import full_tensor
from polia.planning.job import AuxJob
from polia.planning.shapes import Shape
from polia.report.samples import Group
from polia.rollout.sampler import Sampler
from polia.segments import Segment
from polia.training.batches import Batch, run_frozen
from polia.training.method import AuxModel, Method
from polia.training.micro_batches import MicroBatch
from polia.training.trainer import Trainer
from polia_kernels import LossOutput, evidence_gate, evidence_scores, linear_distill_loss, linear_reverse_kl

from .config import VZeroConfig
from .shown import shown_groups
from .teacher import AFTER_CROP, BEFORE_CROP, Teacher, check_same_tokenizer
from .views import check_views, crop_size, make_views

logger = logging.getLogger(__name__)


class _Views(NamedTuple):
    crops: list[Image.Image]
    tree: Segment  # the teacher's prompt, with a branch for each crop


class VZero(Method):
    aux_phase = "teacher"
    unscored = ("iou", "precision", "recall", "f1")  # the student is not asked for boxes

    def __init__(self, args: VZeroConfig, teacher: str | Path | PreTrainedModel, processor: Any) -> None:
        super().__init__(args)
        if args.teacher_decay is not None and teacher != "self":
            raise PoliaError("teacher_decay needs the teacher to be `self`")
        if args.teacher_bits and teacher == "self":
            raise PoliaError("teacher_bits has no effect when the teacher is `self`, which is stored as the student is")
        if teacher == "self" and processor is not None:
            raise PoliaError("teacher_processor has no effect when the teacher is `self`")
        self._source, self._processor, self._objective = teacher, processor, args.objective()
        self._evidence_shares: list[float] = []  # of each row's image, the area that its positive crop takes
        self.settings["teacher"] = getattr(teacher, "name_or_path", teacher)
        self._views, self.has_ratio = 1 if args.gate == "off" else 2, args.loss == "sampled"

    def set_encoder(self, encoder: PromptEncoder, config: PreTrainedConfig) -> None:
        """The teacher is prompted as the student is. Where it reads images alike, it takes the student's pixels."""
        self.encoder = self._teacher_encoder = encoder
        if self._source != "self":
            own_config, processor = loading.config_and_processor(self._source, self._processor)
            check_same_tokenizer(encoder.processor.tokenizer, processor.tokenizer)
            settings = encoder.settings
            if family_of(own_config).limit_pixels is not family_of(config).limit_pixels:
                settings = replace(settings, min_pixels=None, max_pixels=None)
            own = PromptEncoder(copy.deepcopy(processor), own_config, settings, self.args.method_prompt)
            ours, theirs = ((x.processor.to_json_string(), x.processor.chat_template) for x in (encoder, own))
            self._teacher_encoder = encoder if ours == theirs else own

    def read_rows(self, rows: Rows) -> Rows:
        return rows.without("answer")

    def check_row(self, row: Row, sizes: list[Size]) -> int:
        check_views(row, self.args.negative_view)
        branch = BEFORE_CROP, crop_size(row, sizes), AFTER_CROP
        if row.positive_crop is None:
            self._evidence_shares.append(math.prod(branch[1]) / math.prod(sizes[0]))
        return self._teacher_encoder.check_length(row, sizes, self.args.max_prompt_length, branch)

    def plan_aux(self, policy: Shape) -> AuxJob:
        args, source = self.args, self._source
        job = AuxJob(views=self._views, extra_images=self._views, lends_lm_head=not self.has_ratio)
        if source == "self":
            bits, is_ema = args.bits or bits_of(policy.config), args.teacher_decay is not None
            return job._replace(shape=policy, is_copy=True, bits=bits, is_ema=is_ema)
        config = loading.load_config(source) if isinstance(source, str | Path) else source.config
        return job._replace(shape=Shape.of(config), bits=loading.planned_bits(source, config, args.teacher_bits))

    def make_aux_models(self, policy: PreTrainedModel, sampler: Sampler) -> dict[str, AuxModel]:
        self._warn_of_wide_evidence()
        is_ema, dtype = self.args.teacher_decay is not None, self.args.compute_dtype
        if self._source == "self":
            # An EMA takes steps that are too small for half precision.
            model = loading.frozen_copy(policy, torch.float32 if is_ema else dtype)
            for own, theirs in zip(model.parameters(), policy.parameters(), strict=True):
                own.data = own.data.float() if is_ema and theirs.requires_grad else own.data
        else:
            model = loading.load_model(self._source, dtype, self.args.teacher_bits, self.args.device)
            loading.check_head(model.eval().requires_grad_(False))
        # Neither model may meet an id that the other cannot take.
        excluded = {*sampler.excluded_ids, *vocabulary.excluded_ids(model, self._teacher_encoder.processor)}
        sampler.excluded_ids, for_teacher = (
            tuple(sorted(token for token in excluded if token < own.get_output_embeddings().out_features))
            for own in (policy, model)
        )
        self.teacher = Teacher(model, self._teacher_encoder, for_teacher)
        return {"teacher": AuxModel(model, is_ema)}

    def _warn_of_wide_evidence(self) -> None:
        if 4 * (wide := sum(share > 0.5 for share in self._evidence_shares)) > len(self._evidence_shares):
            logger.warning(
                "In %d of %d rows the region around the boxes fills most of the image. Such a crop shows the teacher "
                "little that the student does not see, and leaves no room for a wrong one. Use rows whose evidence is "
                "one small region.",
                *(wide, len(self._evidence_shares)),
            )

    def prepare(self, prompt: Prompt, rng: Random) -> Prompt:
        decoded, encoder = replace(prompt.row, images=prompt.images), self._teacher_encoder
        crops = make_views(decoded, self.args.negative_view, rng)
        tree = self.teacher.prompt(prompt if encoder is self.encoder else encoder.encode(decoded), crops)
        return replace(prompt, prepared=_Views(crops, tree))

    def score(self, batches: list[Batch]) -> None:
        model, lm_head, jobs = self.teacher.model, self.teacher.model.get_output_embeddings(), []
        for batch in batches:
            logprobs = batch.notes = torch.zeros((self._views, *batch.mask.shape), device=batch.mask.device)
            if self.has_ratio:
                batch.scores["teacher_logprobs"] = logprobs[0]
            else:
                dtype = lm_head.weight.dtype if self.args.compute_dtype == torch.float32 else self.args.compute_dtype
                batch.scores["teacher_hidden"] = logprobs.new_zeros(
                    (*batch.mask.shape, lm_head.in_features), dtype=dtype
                )
            trees = [group[0].prompt.prepared.tree for group in batch.groups]
            jobs += [partial(self._teacher_forward, batch, part) for part in batch.split(model, trees, self._views)]
        run_frozen(self.args, model, [*jobs], self._views)
        for batch in batches:
            gate = batch.scores["gate"] = self._gate(batch)
            batch.has_gradient = (gate.sum(dim=1) if gate.dim() == 2 else gate).bool().tolist()
        if not self.has_ratio:
            self._teacher_head: dict[str, Any] = {
                f"teacher_{name}": full_tensor(x) for name, x in lm_head.named_parameters()
            }

    def _teacher_forward(self, batch: Batch, micro_batch: MicroBatch) -> None:
        """Fills in the log-probs [views, B, T], and for the exact loss the positive view's states."""
        scores = self.teacher.score(micro_batch.trees, **self.args.workspace)
        micro_batch.store(scores.logprobs.movedim(0, 2), batch.notes.movedim(0, 2))
        if not self.has_ratio:
            micro_batch.store(scores.hidden, batch.scores["teacher_hidden"])

    def _gate(self, batch: Batch) -> Tensor:
        args, mask = self.args, batch.mask
        if args.gate == "off":
            return torch.ones(len(mask), device=mask.device)
        views, scored, per_token = (batch.notes[0], batch.notes[1], mask), mask.any(dim=1), args.gate == "token"
        # A masked rollout gets an id that no real group has, which keeps it out of its group's statistics.
        group_ids = torch.where(scored, torch.arange(len(mask), device=mask.device) // args.group_size, -1)
        gate = evidence_gate(*views, group_ids, alpha=args.alpha, gamma=args.gamma, per_token=per_token)
        batch.metrics["evidence_score"] = evidence_scores(*views, gamma=args.gamma)[scored].tolist()
        batch.metrics["gate_spread"] = (gate[mask if per_token else scored] - 1).abs().tolist()
        return gate

    def shown_groups(self, batch: Batch) -> Iterator[Group]:
        return shown_groups(batch, self.encoder.vocabulary)

    def loss(self, hidden: Tensor, arguments: dict[str, Any]) -> LossOutput:
        arguments["gradient_tolerance"] = self.args.gradient_tolerance
        if self.has_ratio:
            output = linear_distill_loss(hidden, **arguments, objective=self._objective)
        else:
            output = linear_reverse_kl(hidden, **arguments, **self._teacher_head, aggregation=self.args.aggregation)
        output.metrics["reverse_kl"] = output.metrics.pop("kl")
        return output

    def after_step(self, policy: PreTrainedModel) -> None:
        if self.args.teacher_decay is not None:
            self.teacher.ema_update(policy, self.args.teacher_decay)


class VZeroTrainer(Trainer):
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
        *data: Any,
        teacher: str | Path | PreTrainedModel,
        teacher_processor: Any = None,
        **options: Any,
    ) -> None:
        if teacher is model and not isinstance(model, str | Path):
            raise PoliaError('the teacher would change with the student; for a frozen copy, pass teacher="self"')
        super().__init__(model, VZero(args, teacher, teacher_processor), *data, **options)
        if args.negative != VZeroConfig.negative and all(row.negative_crop is not None for row in self.train_dataset):
            raise PoliaError("negative has no effect, since every row brings its own negative crop")
