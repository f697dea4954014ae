"""The base of every trainer: it checks the data, readies the model, evaluates and keeps the log."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, ProgressCallback, TrainerCallback
from transformers.trainer_utils import IntervalStrategy, get_last_checkpoint

from ..data.images import Size
from ..data.rows import Row
from ..data.screening import hold_out, screen
from ..data.sources import Rows, RowSource, load_rows
from ..errors import PoliaError
from ..models import loading, vocabulary
from ..models.families import can_pack
from ..models.prompts import Prompt, PromptEncoder
from ..rollout.interface import RolloutBackend, Sampling
from ..rollout.transformers_backend import TransformersRollout
from ..scoring.reading import Rollout, describe, read_rollout
from .checkpoints import ResumableTrainer
from .config import TrainingConfig
from .metrics import METRICS_FILE, Meter, MetricsFile, Progress

logger = logging.getLogger(__name__)


class BaseTrainer(ResumableTrainer):
    """A subclass turns an optimiser step's prompts into micro-batches, and a micro-batch into a loss."""

    def __init__(
        self,
        model: str | Path | PreTrainedModel,
        args: TrainingConfig,
        train_dataset: RowSource,
        eval_dataset: RowSource | None = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
    ) -> None:
        self.args = args
        train_rows = load_rows(train_dataset)
        eval_rows = None if eval_dataset is None else load_rows(eval_dataset)
        config, processor = loading.config_and_processor(model, processing_class)
        self.encoder = PromptEncoder(processor, config, args.prompt_settings, args.method_prompt)
        # Before the weights are loaded, so that a bad row is reported at once.
        train_rows, eval_rows = self._split(train_rows, eval_rows)
        self._check_schedule(train_rows, eval_rows)

        policy = loading.load_model(model) if isinstance(model, str | Path) else model
        loading.prepare_for_training(policy, freeze_vision=args.freeze_vision)
        policy.config.polia = self.encoder.settings.apart_from(args.method_prompt)
        if not can_pack(config):
            logger.warning("%s gets plain replay: its image and prompt run once per rollout.", config.model_type)
        use_cache = getattr(policy.config, "use_cache", True)
        self.meter = Meter()
        super().__init__(
            policy,
            args,
            data_collator=self.encoder.encode_all,
            train_dataset=train_rows,
            eval_dataset=eval_rows,
            processing_class=processor,
            callbacks=[MetricsFile(), _UpdateTimer(self.meter), *(callbacks or [])],
            optimizers=optimizers,
        )
        # Trainer turns the cache off in the config, which the saved model would inherit.
        policy.config.use_cache = use_cache
        # A micro-batch's loss is already its share of the step's, so Trainer must not divide it again.
        self.model_accepts_loss_kwargs = True
        if self.pop_callback(ProgressCallback):
            self.add_callback(Progress())

        self.stop_ids = vocabulary.stop_ids(policy, processor.tokenizer)
        self.excluded_ids = vocabulary.excluded_ids(policy, processor)
        self.backend: RolloutBackend = TransformersRollout(policy)
        self._steps_unlogged = 0

    def next_step(self, prompt_batches: Iterator[list[Prompt]], count: int) -> tuple[list[Any], Tensor]:
        """Takes `count` batches of prompts. Returns the step's micro-batches and its loss's denominator."""
        raise NotImplementedError

    def micro_batch_loss(self, batch: Any, denominator: Tensor) -> Tensor:
        raise NotImplementedError

    def check_training_row(self, row: Row, sizes: list[Size]) -> None:
        """Raises PoliaError for a row that this trainer cannot learn from."""
        self._check_length(row, sizes)

    def describe(self, rollouts: list[Rollout]) -> dict[str, list[float]]:
        return describe(rollouts)

    def _check_length(self, row: Row, sizes: list[Size]) -> None:
        self.encoder.check_length(row, sizes, self.args.max_prompt_length)

    def _screen(self, rows: Rows, *, training: bool) -> Rows:
        check = self.check_training_row if training else self._check_length
        return screen(rows, check, skip_bad=self.args.skip_bad_rows, progress=not self.args.disable_tqdm)[0]

    def _split(self, train_rows: Rows, eval_rows: Rows | None) -> tuple[Rows, Rows | None]:
        args = self.args
        train_rows = self._screen(train_rows, training=True)
        if eval_rows is not None:
            return train_rows, self._screen(eval_rows, training=False)
        if args.eval_strategy == IntervalStrategy.NO and not args.eval_on_start:
            return train_rows, None
        train_rows, eval_rows = hold_out(train_rows, args.eval_share)
        if len(eval_rows) > 0:
            logger.info("Training on %d rows, with %d held out for evaluation.", len(train_rows), len(eval_rows))
            return train_rows, eval_rows
        if args.eval_on_start or args.load_best_model_at_end:
            raise PoliaError("there are no rows to evaluate on: give evaluation data, or raise eval_share")
        logger.info("No evaluation: no rows are held out. Give evaluation data to have it.")
        args.eval_strategy = IntervalStrategy.NO
        return train_rows, None

    def _check_schedule(self, train_rows: Rows, eval_rows: Rows | None) -> None:
        args = self.args
        if args.steps_per_epoch(len(train_rows)) < getattr(args, "updates_per_batch", 1):
            raise PoliaError(
                f"{len(train_rows)} training rows do not fill one batch; lower per_device_train_batch_size, "
                "gradient_accumulation_steps or updates_per_batch"
            )
        if metric := (args.metric_for_best_model or "").removeprefix("eval_"):
            column = {"accuracy": "answer", "iou": "boxes"}[metric]
            if eval_rows is None or not any(getattr(row, column) for row in eval_rows):
                raise PoliaError(f"metric_for_best_model is {metric}, but no held-out row has '{column}'")

    def sample(
        self, prompts: list[Prompt], *, group_size: int, temperature: float, seed: int = 0
    ) -> list[list[Rollout]]:
        limit = self.args.max_completion_length
        sampling = Sampling(group_size, limit, temperature, self.stop_ids, self.excluded_ids, seed)
        with self.accelerator.autocast():
            groups = self.backend.generate(prompts, sampling)
        return [
            [read_rollout(prompt, completion, self.encoder.vocabulary) for completion in group]
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    def train(self, resume_from_checkpoint: str | bool | None = None, **options: Any) -> Any:
        """Trains, and then saves the model and its processor into the output folder."""
        resume = resume_from_checkpoint or self.args.resume_from_checkpoint
        folder = Path(self.args.output_dir)
        if not resume:
            refuse_used_folder(folder)
        elif resume is True and get_last_checkpoint(str(folder)) is None:
            raise PoliaError(f"{folder} holds no checkpoint to resume from")
        elif resume is not True:
            if not (Path(resume) / "trainer_state.json").is_file():
                raise PoliaError(f"{resume} is not a checkpoint: it has no trainer_state.json")
            if Path(resume).resolve().parent != folder.resolve():
                refuse_used_folder(folder)
        result = super().train(resume or None, **options)
        self.save_model()
        return result

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, denominator = self.next_step(epoch_iterator, num_batches)
        self._steps_unlogged += 1
        return [{"batch": batch} for batch in batches], denominator

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        with self.accelerator.autocast():
            return self.micro_batch_loss(inputs["batch"], num_items_in_batch)

    def evaluate(
        self, eval_dataset: RowSource | None = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Answers each row once, greedily, and scores the answers and the boxes."""
        rows = self.eval_dataset if eval_dataset is None else self._screen(load_rows(eval_dataset), training=False)
        if rows is None:
            raise PoliaError("there are no rows to evaluate on")
        meter, size = Meter(), self.args.per_device_eval_batch_size
        with meter.timing("total"):
            for start in range(0, len(rows), size):
                prompts = self.encoder.encode_all([rows[i] for i in range(start, min(start + size, len(rows)))])
                meter.add_all(self.describe([one for (one,) in self.sample(prompts, group_size=1, temperature=0)]))
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in meter.take().items()}
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            # fp16's loss scaling overflows now and then by design, and skips that step.
            if not math.isfinite(logs["loss"] + (0 if self.args.fp16 else logs.get("grad_norm", 0))):
                raise PoliaError(f"training diverged by step {self.state.global_step}; lower learning_rate")
            logs |= self.meter.take(self._steps_unlogged)
            self._steps_unlogged = 0
        super().log(logs, start_time)


def refuse_used_folder(folder: Path) -> None:
    if folder.is_file():
        raise PoliaError(f"output_dir {folder} is a file")
    log = folder / METRICS_FILE
    if (log.is_file() and log.stat().st_size) or (folder / "config.json").exists() or any(folder.glob("checkpoint-*")):
        raise PoliaError(f"{folder} already holds a run or a model; choose another output_dir, or resume that run")


class _UpdateTimer(TrainerCallback):
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._meter.start("update")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._meter.stop("update")
