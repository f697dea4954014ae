"""The base of every trainer: it checks the data, readies the model, evaluates and keeps the log."""

import hashlib
import json
import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, ProgressCallback, TrainerCallback, set_seed
from transformers.trainer_utils import IntervalStrategy

from ..data.images import Size
from ..data.rows import Row
from ..data.screening import hold_out, screen
from ..data.sources import Rows, RowSource, load_rows
from ..errors import PoliaError
from ..models import adapters, loading, sharding, vocabulary
from ..models.families import can_pack
from ..models.prompts import Prompt, PromptEncoder
from ..replay.tree import Segment
from ..report.page import try_report
from ..rollout.choice import TransformersSampler, choose_backend
from ..rollout.interface import RolloutBackend, Sampler, Sampling
from ..rollout.vllm_backend import EngineSettings, VllmRollout
from ..scoring.reading import Rollout, read_rollout, rollout_metrics
from .config import TrainingConfig
from .memory import explain_out_of_memory
from .metrics import Meter, MetricsFile, Progress
from .micro_batches import Completions, MicroBatch, split_micro_batches
from .parallel import ParallelTrainer, own_prompts

logger = logging.getLogger(__name__)

_ROWS_IN_IDENTITY = 256


class BaseTrainer(ParallelTrainer):
    """A subclass supplies `next_step`, which turns an optimiser step's prompts into micro-batches."""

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
        if optimizers[0] is not None and (args.shard or args.lora_rank):
            raise PoliaError("shard and lora_rank replace the trained weights, so choose the optimiser with `optim`")
        if args.lora_rank and isinstance(model, str | Path) and loading.base_model_of(model):
            raise PoliaError(f"{model} is an adapter; to train a new one on top of it, run `polia merge` first")
        train_rows = load_rows(train_dataset)
        eval_rows = None if eval_dataset is None else load_rows(eval_dataset)
        config, processor = loading.config_and_processor(model, processing_class)
        self.encoder = PromptEncoder(processor, config, args.prompt_settings, args.method_prompt)
        self.uses_vllm = choose_backend(args.rollout, config, args.device) == "vllm"
        if not self.uses_vllm:
            args.refuse_changed("without vLLM", *args.vllm_options)
        # Before the weights are loaded, so that a bad row is reported at once.
        train_rows, eval_rows = self._split(train_rows, eval_rows)
        self._check_schedule(train_rows, eval_rows)
        if not can_pack(config):
            logger.warning("%s gets plain replay: its image and prompt run once per rollout.", config.model_type)

        self.meter = Meter()
        self.aux_models = {}
        with explain_out_of_memory(self.meter, args):
            policy = self._make_policy(model)
            self.stop_ids = vocabulary.stop_ids(policy, processor.tokenizer)
            self.excluded_ids = vocabulary.excluded_ids(policy, processor)
            self.sampler = self._make_sampler(policy)
            models = [policy, *self.make_aux_models(policy)]
            for one in models:
                if args.shard:
                    sharding.shard(one, args.device, args.compute_dtype)
                one.to(args.device)
        use_cache = getattr(policy.config, "use_cache", True)
        super().__init__(
            policy,
            args,
            data_collator=partial(own_prompts, self.encoder, args.process_index, args.world_size),
            train_dataset=train_rows,
            eval_dataset=eval_rows,
            processing_class=processor,
            callbacks=[MetricsFile(), _UpdateTimer(self.meter), _NoInputGradients(), *(callbacks or [])],
            optimizers=optimizers,
        )
        # Trainer turns the cache off in the config, which the saved model would inherit.
        policy.config.use_cache = use_cache
        # A micro-batch's loss is already its share of the step's, so Trainer must not divide it again.
        self.model_accepts_loss_kwargs = True
        if self.pop_callback(ProgressCallback):
            self.add_callback(Progress())
        with self.accelerator.autocast():
            for one in models:
                loading.check_logits(one)
        self._steps_unlogged = 0

    def _make_policy(self, model: str | Path | PreTrainedModel) -> PreTrainedModel:
        args = self.args
        policy = loading.load_model(model) if isinstance(model, str | Path) else model
        loading.prepare_for_training(policy, freeze_vision=args.freeze_vision)
        policy.config.polia = self.encoder.settings.apart_from(args.method_prompt) | {"method": args.method}
        if args.lora_rank:
            if not policy.config.name_or_path:
                logger.warning("The model comes from no folder, so its adapters will not load until it is saved too.")
            set_seed(args.seed)  # every rank must draw the same adapters
            adapters.add_adapters(policy, args.lora_rank, args.lora_alpha or 2 * args.lora_rank, args.lora_targets)
            self.aux_models["base model"] = policy.base_fingerprint
            loading.narrow_frozen_layers(policy, args.compute_dtype)
        return policy

    def _make_sampler(self, policy: PreTrainedModel) -> Sampler:
        args = self.args
        if not self.uses_vllm:
            return TransformersSampler(
                sharding.UnshardedCopy(policy, args.device, args.compute_dtype) if args.shard else policy
            )
        length = args.max_prompt_length + args.max_completion_length
        settings = EngineSettings(
            args.device, args.compute_dtype, length, args.vllm_memory, args.seed, args.distributed
        )
        return VllmRollout(policy, self.encoder, settings)

    def make_aux_models(self, policy: PreTrainedModel) -> list[PreTrainedModel]:
        """The other models that the loss needs. They and the policy are then placed, or sharded."""
        return []

    def take_prompts(self, prompt_batches: Iterator[list[Prompt]], count: int) -> list[list[Prompt]]:
        with self.meter.timing("data"):
            batches = list(islice(prompt_batches, count))
        self.restore_random_state()
        return batches

    def split_micro_batches(
        self, model: PreTrainedModel, prompts: Sequence[Segment], completions: Completions, views: int = 1
    ) -> list[MicroBatch]:
        # Plain replay runs the layers once per prompt, and sharded ranks must run them equally often.
        one_prompt = self.args.shard and not can_pack(model.config)
        return split_micro_batches(prompts, completions, views * self.args.token_budget, one_prompt=one_prompt)

    def check_training_row(self, row: Row, sizes: list[Size]) -> None:
        """Raises PoliaError for a row that this trainer cannot learn from."""
        self._check_length(row, sizes)

    def rollout_metrics(self, rollouts: list[Rollout]) -> dict[str, list[float]]:
        return rollout_metrics(rollouts)

    def _check_length(self, row: Row, sizes: list[Size]) -> None:
        self.encoder.check_length(row, sizes, self.args.max_prompt_length)

    def _screen(self, rows: Rows, *, training: bool) -> Rows:
        check = self.check_training_row if training else self._check_length
        progress = not self.args.disable_tqdm and self.args.process_index == 0
        return screen(rows, check, skip_bad=self.args.skip_bad_rows, progress=progress)[0]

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
        if args.steps_per_epoch(len(train_rows)) < args.steps_per_batch:
            raise PoliaError(
                f"{len(train_rows)} training rows do not fill one batch; lower per_device_train_batch_size, "
                "gradient_accumulation_steps or updates_per_batch"
            )
        if metric := (args.metric_for_best_model or "").removeprefix("eval_"):
            column = {"accuracy": "answer", "iou": "boxes"}[metric]
            if eval_rows is None or not any(getattr(row, column) for row in eval_rows):
                raise PoliaError(f"metric_for_best_model is {metric}, but no held-out row has '{column}'")

    def identity(self) -> dict[str, Any]:
        args, rows = self.args, self.train_dataset
        sampled = (rows[index] for index in range(0, len(rows), -(-len(rows) // _ROWS_IN_IDENTITY)))
        content = [
            (row.question, row.answer, row.boxes, [one.name for one in row.images if isinstance(one, Path)])
            for row in sampled
        ]
        return {
            "method": args.method,
            "rows": len(rows),
            "row digest": hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16],
            "prompts per step": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
            **{name: getattr(args, name) for name in ("seed", "data_seed", "train_sampling_strategy")},
        }

    def sample(
        self, backend: RolloutBackend, prompts: list[Prompt], *, group_size: int, temperature: float, seed: int = 0
    ) -> list[list[Rollout]]:
        limit = self.args.max_completion_length
        sampling = Sampling(group_size, limit, temperature, self.stop_ids, self.excluded_ids, seed)
        with self.accelerator.autocast():
            groups = backend.generate(prompts, sampling) if prompts else []
        return [
            [read_rollout(prompt, completion, self.encoder.vocabulary) for completion in group]
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    def train(self, resume_from_checkpoint: str | bool | None = None, **options: Any) -> Any:
        with explain_out_of_memory(self.meter, self.args):
            result = super().train(resume_from_checkpoint, **options)
        if self.args.should_save and (report := try_report(Path(self.args.output_dir))):
            logger.info("The run's report is %s.", report)
        return result

    def get_batch_samples(self, *arguments: Any) -> Any:
        self._steps_unlogged += 1
        return super().get_batch_samples(*arguments)

    def evaluate(
        self, eval_dataset: RowSource | None = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Answers each row once, greedily, and scores the answers and the boxes. Every rank must call this."""
        rows = self.eval_dataset if eval_dataset is None else self._screen(load_rows(eval_dataset), training=False)
        if rows is None:
            raise PoliaError("there are no rows to evaluate on")
        meter, size = Meter(), self.args.per_device_eval_batch_size or self.sampler.batch_size
        own = range(self.args.process_index, len(rows), self.args.world_size)
        with explain_out_of_memory(meter, self.args), meter.timing("total"), self.sampler.awake() as backend:
            for start in range(0, len(own), size):
                for prompts in self.encoder.encode_in_batches([rows[index] for index in own[start : start + size]]):
                    groups = self.sample(backend, prompts, group_size=1, temperature=0)
                    meter.add_all(self.rollout_metrics([one for (one,) in groups]))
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


class _NoInputGradients(TrainerCallback):
    """For checkpointing, transformers makes every embedding need a gradient, so a frozen tower would run backward."""

    def on_train_begin(self, args: Any, *_: Any, model: PreTrainedModel, **__: Any) -> None:
        is_on = getattr(args, "activation_checkpointing", False) or args.gradient_checkpointing
        if is_on and not args.reentrant_checkpointing:  # only the reentrant kind relies on that
            model.disable_input_require_grads()


class _UpdateTimer(TrainerCallback):
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._meter.start("update")

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._meter.start("optimizer")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._meter.stop("optimizer")
        self._meter.stop("update")
