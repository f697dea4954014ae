"""The training loop. It takes its optimiser, schedule, callbacks, loggers and hub from `transformers.Trainer`."""

import copy
import logging
import sys
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import transformers
from transformers import PreTrainedModel, ProgressCallback, TrainerCallback
from transformers.trainer_utils import IntervalStrategy, TrainOutput

from ..data.fingerprint import digest
from ..data.sources import RowSource, load_rows
from ..errors import DivergedError, EvaluationError, PoliaError
from ..evaluation.evaluator import Evaluator
from ..memory import explain_out_of_memory
from ..models import loading
from ..models.prompts import Prompt, PromptEncoder
from ..rollout.interface import Completion, PartialGroup
from ..rollout.reading import Rollout
from ..rollout.sampler import Sampler
from .batches import Batch, add_logprobs
from .checkpoints import Checkpointer
from .completion_log import CompletionLog
from .fitting import fit_to_gpu
from .hub import push_model
from .in_flight import InFlight
from .loader import Plan
from .method import Method
from .metrics import Meter, MetricsFile
from .model_card import write_model_card
from .offload import WaitingModel
from .policy import check_models, make_policy, place
from .progress import Progress, ProgressLines
from .resampling import refill
from .rows import CheckedRows
from .run import Run
from .snapshots import Snapshots
from .stops import Stops
from .update import Updater

logger = logging.getLogger(__name__)


class Trainer(transformers.Trainer):
    """Trains a model with a `Method`, whose `args` are the settings. `PoliaTrainer` explains the other arguments."""

    kept_step: int | None = None  # whose weights the model has, once the best have replaced the last

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Trains, and then saves the model and its processor into the output folder."""
        method, run, timing = self.method, Run(self), self.meter.timing
        with run.running(resume_from_checkpoint or self.args.resume_from_checkpoint):
            for plan in run.plans():  # the rows of the next `updates_per_batch` steps
                with self.stops.together(), timing("data"):
                    prompts = self._prompts(plan)
                if method.on_policy:
                    with timing("rollout"):
                        self.sampler.sync_weights()
                    with self.stops.together(), timing("rollout"):
                        steps = self._sample(plan, prompts)  # each step's batches of groups
                    if self.in_flight.is_used:
                        self.in_flight.share()
                    self._reward(sampled := [batch for step in steps for batch in step])  # and advantages
                    if self.args.resampling_rounds:
                        steps = self._resample(run, plan, steps)
                    self._score(steps)  # the reference model, or the teacher and the gate
                    self._show(sampled)  # not their replacements, which would bias the log
                else:
                    steps = self._demonstrate(prompts)
                for number, batches in enumerate(steps):
                    run.notify("on_step_begin")
                    with timing("update"):
                        with self.stops.interruptible(number == 0):
                            for micro_batch in self.updater.split(batches, fresh=method.on_policy and number == 0):
                                self.updater.backward(micro_batch)  # replay, the method's loss, and its gradient
                            self.updater.average_gradients()
                        run.optimizer_step(plan.epochs[number])
                    run.after_step(ends_batch=batches is steps[-1])  # log, evaluate, checkpoint
                    if run.is_cut_short:
                        break
        return run.output

    def _prompts(self, plan: Plan) -> list[list[list[Prompt]]]:
        steps = plan.prompts.result()
        self.meter.count("skipped_rows", plan.rows - sum(len(batch) for step in steps for batch in step))
        return [[batch for batch in step if batch] for step in steps]

    def _sample(self, plan: Plan, steps: list[list[list[Prompt]]]) -> list[list[Batch]]:
        args, prompts = self.args, [prompt for step in steps for batch in step for prompt in batch]
        # From the step's number, so that a resumed run draws what an unbroken one would have.
        seed = int(np.random.SeedSequence([args.seed, self.state.global_step, args.process_index]).generate_state(1)[0])
        sampler, steps_before = self.sampler, self.sampler.backend.decode_steps

        def on_finished(group: PartialGroup) -> None:
            self.method.start_rewards(lambda: sampler.read(group.prompt, group.completions))

        if self.in_flight.is_used:
            sampling = sampler.sampling(args.group_size, args.temperature, seed)
            taken = self.in_flight.next_groups(plan, self.state.global_step, sampling, on_finished)
            self.meter.add_all({"lag": [self.state.global_step - group.first_step for group in taken]})
            groups = iter([sampler.read(group.prompt, group.completions) for group in taken])
            size = args.per_device_train_batch_size
            steps = [[[x.prompt for x in taken[start : start + size]] for start in range(0, len(taken), size)]]
        else:
            groups = iter(sampler.sample(prompts, args.group_size, args.temperature, seed, on_finished))
        self.meter.add_slowest("decode_steps", sampler.backend.decode_steps - steps_before)
        if not args.resampling_rounds:
            sampler.sleep()
        return [[self._batch(list(islice(groups, len(batch)))) for batch in step] for step in steps]

    def _batch(self, groups: list[list[Rollout]]) -> Batch:
        sampled = {"temperature": self.args.temperature, "excluded_ids": self.sampler.excluded_ids}
        return Batch(self.args, groups, sampled | ({"top_p": self.args.nucleus} if self.args.nucleus < 1 else {}))

    def _resample(self, run: Run, plan: Plan, steps: list[list[Batch]]) -> list[list[Batch]]:
        args, sampler, step = self.args, self.sampler, self.state.global_step
        rng, steps_before = Random(f"resample {args.seed} {step} {args.process_index}"), sampler.backend.decode_steps

        def draw(count: int) -> list[Batch]:
            prompts = run.loader.extra(count, plan.place[0], step, rng)
            groups = sampler.sample(prompts, args.group_size, args.temperature, rng.getrandbits(32))
            self.method.reward(batches := [self._batch([group]) for group in groups])
            self.meter.count("resampled_groups", len(groups))
            return batches

        with self.stops.together(), self.meter.timing("rollout"):
            steps = [refill(batches, args.resampling_rounds, draw) for batches in steps]
            self.meter.add_slowest("decode_steps", sampler.backend.decode_steps - steps_before)
            sampler.sleep()
        return steps

    def _demonstrate(self, steps: list[list[list[Prompt]]]) -> list[list[Batch]]:
        def group(prompt: Prompt) -> list[Rollout]:
            return [Rollout(prompt, Completion(prompt.prepared, [0.0] * len(prompt.prepared), False), "", [], [])]

        return [[Batch(self.args, list(map(group, batch))) for batch in step] for step in steps]

    def _reward(self, batches: list[Batch]) -> None:
        with self.stops.together(), self.meter.timing("score"):
            self.method.reward(batches)
            self.meter.add_all(self._metrics([rollout for batch in batches for rollout in batch.rollouts]))

    def _score(self, steps: list[list[Batch]]) -> None:
        method, timing, batches = self.method, self.meter.timing, [batch for step in steps for batch in step]
        with self.stops.interruptible():
            if method.aux_phase:
                with timing(method.aux_phase), ExitStack() as stack:
                    for waiting in self._waiting:
                        stack.enter_context(waiting.on_device())
                    method.score(batches)
            if steps[1:] and method.has_ratio:
                with timing("old_policy"):
                    add_logprobs("old_logprobs", self.args, self.model, batches[len(steps[0]) :])

    def _show(self, batches: list[Batch]) -> None:
        for batch in batches:
            self.meter.add_all(batch.metrics)
            self.snapshots.offer(self.state.global_step, self.method.shown_groups(batch))
            self.completion_log.offer(batch)

    def _metrics(self, rollouts: list[Rollout]) -> dict[str, list[float]]:
        return {name: x for name, x in self.evaluator.metrics(rollouts).items() if name not in self.method.unscored}

    def __init__(
        self,
        model: str | Path | PreTrainedModel,
        method: Method,
        train_dataset: RowSource,
        eval_dataset: RowSource | None = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
    ) -> None:
        self.method, args = method, method.args
        self.args, self._own_schedule = args, optimizers[1]
        for name in args.changed("shard", "lora_rank", "offload_optimizer", "bf16_weights"):
            if optimizers[0] is not None and getattr(args, name):
                raise PoliaError(f"with {name}, the trainer makes the optimiser itself, so choose it with `optim`")
        sources = load_rows(train_dataset), None if eval_dataset is None else load_rows(eval_dataset)
        config, processor = loading.config_and_processor(model, processing_class)
        check_models(model, config, method)
        self.encoder = PromptEncoder(processor, config, args.prompt_settings, args.method_prompt)
        method.settings["model"] = config.name_or_path
        method.set_encoder(self.encoder, config)
        self.sampler = Sampler(self.encoder, config, args, args.device)
        self._check_rows(*sources)  # before the weights are loaded, so that a bad row is reported at once
        if args.device.type == "cuda":
            extents = self.rows.extents | self._held_out()[0].extents
            work = {"evaluated_rows": len(self.eval_dataset or ()), "own_optimizer": optimizers[0] is not None}
            self.job = fit_to_gpu(method, config, self.sampler, extents, **work)

        self.evaluator = Evaluator(self.sampler, args.per_device_eval_batch_size)
        self.meter, self.snapshots = Meter(), Snapshots(args)
        self.stops = Stops(args.process_index, args.world_size, bool(args.shard))
        with explain_out_of_memory(self.meter, args):
            self.model = policy = make_policy(model, config, args, self.encoder)
            self.sampler.attach(policy, args.compute_dtype, args.seed, shard=bool(args.shard))
            aux_models = method.make_aux_models(policy, self.sampler)
            self.checkpointer = Checkpointer(self, aux_models)
            for own in (policy, *(aux.model for aux in aux_models.values())):
                place(own, args)
            self._waiting = [WaitingModel(x.model, args.device) for x in aux_models.values() if args.offload_aux_model]
        use_cache, given = getattr(policy.config, "use_cache", True), copy.copy(args)
        given.enable_jit_checkpoint = False  # `Stops` does that; Trainer's own handler would swallow every SIGTERM
        super().__init__(
            policy,
            given if args.enable_jit_checkpoint else args,
            train_dataset=self.train_dataset,
            eval_dataset=self.eval_dataset,
            processing_class=processor,
            callbacks=[MetricsFile(), *[self.snapshots] * method.on_policy, *(callbacks or [])],
            optimizers=optimizers,
        )
        # Trainer turns the KV cache off in the config, which the saved model would inherit.
        self.args, policy.config.use_cache = args, use_cache
        self.completion_log = CompletionLog(self.callback_handler.callbacks)
        if method.on_policy and args.log_completions:
            self.add_callback(self.completion_log)
        if self.pop_callback(ProgressCallback):
            self.add_callback(Progress() if sys.stderr.isatty() else ProgressLines())

    def _check_rows(self, train_rows: Any, eval_rows: Any) -> None:
        args, method = self.args, self.method
        evaluates = args.eval_strategy != IntervalStrategy.NO or args.eval_on_start
        share = args.eval_share if evaluates and eval_rows is None else 0
        train_rows = method.read_rows(train_rows)
        self.rows = CheckedRows(train_rows, self.encoder, args, method.check_row, share, trains=True)
        self._eval_rows = None if eval_rows is None else CheckedRows(eval_rows, self.encoder, args)
        if self._eval_rows:
            method.settings["evaluation rows"] = digest([x for x, _ in self._eval_rows.identify(None)["fingerprints"]])
        self._show_rows()
        if self.rows.held_out:
            logger.info(
                "Training on %d rows, with %d held out for evaluation.", len(self.rows.kept), len(self.rows.held_out)
            )
        elif evaluates and eval_rows is None:
            if args.eval_on_start or args.load_best_model_at_end:
                raise PoliaError("there are no rows to evaluate on: give evaluation data, or raise eval_share")
            logger.info("No evaluation: no rows are held out. Give evaluation data to have it.")
            args.eval_strategy = IntervalStrategy.NO
        if args.steps_per_epoch(len(self.train_dataset)) < args.steps_per_batch:
            raise PoliaError(
                f"{len(self.train_dataset)} training rows do not fill one batch; lower per_device_train_batch_size, "
                "gradient_accumulation_steps or updates_per_batch"
            )
        if metric := (args.metric_for_best_model or "").removeprefix("eval_"):
            column = {"accuracy": "answer", "iou": "boxes"}[metric]
            if not any(getattr(row, column) for row in self.eval_dataset or ()):
                raise PoliaError(f"metric_for_best_model is {metric}, but no held-out row has '{column}'")

    def _show_rows(self) -> None:
        rows, indices = self._held_out()
        self.train_dataset = self.rows.source.select(self.rows.kept)
        self.eval_dataset = rows.source.select(indices) if indices else None
        self._shown = self.train_dataset, self.eval_dataset

    def _held_out(self) -> tuple[CheckedRows, list[int]]:
        return (self._eval_rows, self._eval_rows.kept) if self._eval_rows else (self.rows, self.rows.held_out)

    def held_out_notes(self) -> list[str]:
        """Logs what a reader of the held-out scores should know."""
        (rows, indices), notes = self._held_out(), []
        if (overlap := self.rows.overlap(rows, indices))["images"]:
            notes.append(
                f"Of {len(indices):,} evaluation rows, {overlap['rows']:,} repeat a training row, and "
                f"{overlap['images']:,} show an image that is trained on."
            )
        if unused := len(self.rows.unused):
            notes.append(f"{unused:,} more rows are held out, and not evaluated. To train on more, lower eval_share.")
        for note in notes:
            logger.warning("%s", note)
        return notes

    def prepare_update(self, max_steps: int) -> None:
        if (self.train_dataset, self.eval_dataset) != self._shown:
            raise PoliaError("the rows are checked when the trainer is made, so they cannot be replaced; make another")
        self._show_rows()  # a resume may have brought its own split
        self.meter.clear()
        self.kept_step = None
        self.in_flight = InFlight(self.sampler, self.args)
        if not hasattr(self, "updater"):
            if vllm := self.sampler.uses_vllm and self.method.on_policy:
                # The engine's start moves the process to another CUDA stream, so it comes before all other work.
                with self.meter.timing("rollout"):
                    self.sampler.sync_weights()
                    self.sampler.sleep()
            self.updater = Updater(self.model, self.method, self.accelerator.scaler, self.meter, vllm)
        self.lr_scheduler = self._own_schedule
        self.create_optimizer()
        self.create_scheduler(max_steps)
        getattr(self.optimizer, "train", lambda: None)()  # a schedule-free one has modes
        self.callback_handler.optimizer, self.callback_handler.lr_scheduler = self.optimizer, self.lr_scheduler

    def evaluate(
        self, eval_dataset: RowSource | None = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Answers each row once, greedily, and scores the answers and the boxes. Every rank must call this."""
        args, meter, (rows, indices) = self.args, Meter(), self._held_out()
        if eval_dataset is not None and eval_dataset is not self.eval_dataset:
            indices = (rows := CheckedRows(load_rows(eval_dataset), self.encoder, args)).kept
        if not indices:
            raise PoliaError("there are no rows to evaluate on")
        with meter.timing("total"):
            self.sampler.sync_weights()
            with self.stops.together():
                self._measure(rows, indices[args.process_index :: args.world_size], meter)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in meter.take().items()}
        with self.stops.callbacks():
            self.log(dict(metrics))
            self.control: Any = self.callback_handler.on_evaluate(args, self.state, self.control, metrics)
        return metrics

    def _measure(self, rows: CheckedRows, indices: list[int], meter: Meter) -> None:
        meter.count("skipped_rows", len(indices))
        try:
            with explain_out_of_memory(meter, self.args):
                for rollout in self.evaluator.answer(indices, rows.prompt):
                    meter.add_all(self._metrics([rollout]))
                    meter.count("skipped_rows", -1)
        except DivergedError:
            raise
        except Exception as error:
            raise EvaluationError(str(error) or repr(error)) from error
        finally:
            self.sampler.sleep()

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Every rank must call this."""
        self.checkpointer.save_model(Path(output_dir or self.args.output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(self, **metadata: Any) -> None:
        """Every saved model has one. `metadata`, such as a license, goes into its header."""
        if self.args.should_save:
            write_model_card(self, Path(self.args.output_dir), Path(self.args.output_dir), **metadata)

    def push_to_hub(self, commit_message: str | None = "End of training", blocking: bool = True, **options: Any) -> Any:
        """As Trainer's, but what a resume has set aside stays here."""
        return push_model(self, commit_message, blocking, **options)
