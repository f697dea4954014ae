"""All that surrounds the loop: the start or resume, the epochs, what follows a step, and the end, however it comes."""

import logging
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from filelock import FileLock
from transformers import TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from .. import run_folder
from ..errors import DivergedError, EvaluationError, PoliaError, WriteError
from ..files import sole_writer
from ..memory import explain_out_of_memory
from ..models.adapters import has_adapters
from ..models.storage import restore_weights
from ..report.page import try_report
from .hub import push_checkpoint
from .loader import Loader, Plan
from .policy import begin_training
from .record import RunRecord

logger = logging.getLogger(__name__)

_RESCUE_LOCK = ".rescue"
_REPORT_SECONDS = 30


class Run:
    """One call to `train`."""

    output: TrainOutput

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._args, self._folder = trainer, trainer.args, Path(trainer.args.output_dir)
        self._checkpointer, self._total_loss = trainer.checkpointer, 0.0
        self._next_report = time.monotonic() + _REPORT_SECONDS
        self._put_off: set[str] = set()
        self._weights_torn, self._model_saved = False, False

    def notify(self, event: str) -> None:
        trainer = self._trainer
        with trainer.stops.callbacks():
            trainer.control = getattr(trainer.callback_handler, event)(self._args, trainer.state, trainer.control)

    def _log(self, metrics: dict[str, float]) -> None:
        with self._trainer.stops.callbacks():
            self._trainer.log(metrics)
        if self._args.should_save and (start := time.monotonic()) >= self._next_report:
            try_report(self._folder)
            self._next_report = start + max(_REPORT_SECONDS, 100 * (time.monotonic() - start))  # 1% of the time at most

    @contextmanager
    def running(self, resume: str | Path | bool | None) -> Iterator[None]:
        trainer, args = self._trainer, self._args
        with ExitStack() as stack:
            with trainer.stops.together():
                if args.should_save:
                    stack.enter_context(sole_writer(self._folder))
                    run_folder.clear_staging(self._folder)
            with trainer.stops.together():
                record = self._checkpointer.record = RunRecord(trainer.rows, trainer.method, resume)
            with explain_out_of_memory(trainer.meter, args):
                self._start(record)
            self.loader = stack.enter_context(closing(Loader(trainer.rows, trainer.method)))
            stack.enter_context(trainer.stops.handling_signals())
            stack.callback(self._report)
            try:
                with explain_out_of_memory(trainer.meter, args):
                    self.notify("on_train_begin")
                    self._catch_up(record)
                    yield
                    self._finish()
            except BaseException as error:
                self._stop(error)
                raise
        if args.push_to_hub:
            trainer.push_to_hub(revision=args.hub_revision)

    def _start(self, record: RunRecord) -> None:
        trainer, args = self._trainer, self._args
        self._steps_per_epoch = per_epoch = args.steps_per_epoch(len(trainer.rows.kept))
        max_steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        begin_training(trainer.model, args, trainer.encoder)
        trainer.prepare_update(max_steps)
        trainer.state, trainer.control = TrainerState(), TrainerControl()
        if record.checkpoint:
            self._checkpointer.restore(record.checkpoint)
            logger.info("Resuming from %s.", record.checkpoint)
        state = trainer.state
        trainer.method.begin(state)
        state.train_batch_size = args.per_device_train_batch_size
        state.compute_steps(args, max_steps)
        state.init_training_references(trainer, max_steps, math.ceil(max_steps / per_epoch), None)
        self._checkpoint, self._saved_at, self._began = record.checkpoint, time.monotonic(), time.time()
        self._first_step = self._logged_step = self._saved_step = state.global_step
        self._checkpointer.mark()
        with trainer.stops.together():
            if args.should_save:
                (self._folder / _RESCUE_LOCK).unlink(missing_ok=True)
                if record.restarts:
                    logger.warning("There is no checkpoint, so the run starts again. Its old log is set aside.")
                    run_folder.set_aside([self._folder / run_folder.METRICS_FILE])
                record.notes = trainer.held_out_notes()
                record.write(self._folder)
                if (old := self._folder / run_folder.OLD_SAMPLES_FOLDER).is_dir():
                    shutil.copytree(old, run_folder.samples_folder(self._folder), dirs_exist_ok=True)
                    shutil.rmtree(old)

    def _catch_up(self, record: RunRecord) -> None:
        trainer, control = self._trainer, self._trainer.control
        control.should_training_stop = trainer.state.global_step >= trainer.state.max_steps
        if owed := record.checkpoint and (run_folder.read_record(record.checkpoint) or {}).get("owed"):
            control.should_save = "should_save" in owed
            control.should_evaluate = "should_evaluate" in owed and trainer.eval_dataset is not None
            self._log_evaluate_save()
        elif self._args.eval_on_start or (self._args.eval_on_start is None and self._evaluates_first):
            self._evaluate()

    @property
    def _evaluates_first(self) -> bool:
        return self._trainer.state.global_step == 0 and self._args.eval_strategy != "no" and not self._args.eval_delay

    def plans(self) -> Iterator[Plan]:
        trainer, state = self._trainer, self._trainer.state
        first_epoch, steps_done = divmod(state.global_step, self._steps_per_epoch)
        for epoch in range(first_epoch, state.num_train_epochs):
            if trainer.control.should_training_stop:
                return
            self.notify("on_epoch_begin")
            skipped = steps_done if epoch == first_epoch and not self._args.ignore_data_skip else 0
            for plan in self.loader.epoch(epoch, skipped, range(state.global_step, state.max_steps)):
                self._checkpointer.mark()
                yield plan
                if self.is_cut_short:
                    break
            self.notify("on_epoch_end")
            self._log_evaluate_save()

    @property
    def is_cut_short(self) -> bool:
        return self._trainer.control.should_epoch_stop or self._trainer.control.should_training_stop

    def optimizer_step(self, epoch: float) -> None:
        trainer, updater = self._trainer, self._trainer.updater
        grad_norm = updater.clip(trainer.optimizer)
        with trainer.stops.together(interruptible=False):
            loss = updater.check(trainer.state.global_step + 1, grad_norm)
        self.notify("on_pre_optimizer_step")
        self._latest = {"grad_norm": grad_norm, "learning_rate": float(trainer.optimizer.param_groups[0]["lr"])}
        self._weights_torn = True
        with trainer.meter.timing("optimizer"):
            updater.apply(trainer.optimizer, trainer.lr_scheduler, trainer.state.global_step)
        try:
            self.notify("on_optimizer_step")
        finally:
            trainer.state.global_step, trainer.state.epoch = trainer.state.global_step + 1, epoch
            self._weights_torn = False
            self._checkpointer.mark()
        trainer.meter.add("loss", loss)
        self._total_loss += loss
        trainer.model.zero_grad()
        if (every := self._args.torch_empty_cache_steps) and trainer.state.global_step % every == 0:
            torch.cuda.empty_cache()

    def after_step(self, *, ends_batch: bool) -> None:
        """A checkpoint waits until no sampled rollouts are left, and so does an evaluation that may pick the best."""
        self.notify("on_step_end")
        control, ends_batch = self._trainer.control, ends_batch or self.is_cut_short
        flags = ["should_save", *["should_evaluate"] * bool(self._args.metric_for_best_model)]
        due = self._put_off | {flag for flag in flags if getattr(control, flag)}
        self._put_off = set() if ends_batch else due
        for flag in flags:
            setattr(control, flag, ends_batch and flag in due)
        self._log_evaluate_save(timer=ends_batch)

    def _log_evaluate_save(self, *, timer: bool = False) -> None:
        trainer, args, state = self._trainer, self._args, self._trainer.state
        if trainer.control.should_log and state.global_step > self._logged_step:
            steps, self._logged_step = state.global_step - self._logged_step, state.global_step
            self._log(self._latest | trainer.meter.take(steps))
        is_best = trainer.control.should_evaluate and self._is_best(self._evaluate())
        saves, late = args.save_strategy != "no", time.monotonic() - self._saved_at >= 60 * args.save_minutes
        if trainer.control.should_save or (saves and is_best):
            self._save("schedule" if trainer.control.should_save else "best")
        elif timer and saves and args.save_minutes and any(gather_object([late])):
            try:
                self._save("timer")
            except WriteError as error:  # stopping would lose what this was to protect
                logger.warning("Training goes on without this checkpoint: %s.", error)
                self._saved_at = time.monotonic()

    def _evaluate(self) -> dict[str, float]:
        trainer = self._trainer
        if trainer.control.should_training_stop:
            self._save_model()
        try:
            return trainer.evaluate()
        except EvaluationError as error:
            logger.warning("The evaluation at step %d failed, and is left out: %s", trainer.state.global_step, error)
        trainer.control.should_evaluate = False
        self._log({"eval_failed": 1})
        return {}

    def _is_best(self, metrics: dict[str, float]) -> bool:
        args, state = self._args, self._trainer.state
        score = metrics.get(f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}")
        sign = 1 if args.greater_is_better else -1
        if score is None or (state.best_metric is not None and sign * score <= sign * state.best_metric):
            return False
        state.best_metric, state.best_global_step = score, state.global_step
        return True

    def _save(self, reason: str) -> None:
        self._checkpointer.mark()
        self._checkpoint, self._saved_step = self._checkpointer.save(reason), self._trainer.state.global_step
        self._saved_at = time.monotonic()
        with self._trainer.stops.callbacks():
            if self._args.push_to_hub and self._args.should_save:
                push_checkpoint(self._trainer, self._checkpoint)
        self.notify("on_save")

    def _save_model(self) -> None:
        if not self._model_saved:
            self._checkpointer.save_model(self._folder)
        self._model_saved = True

    def _finish(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        evaluations = (line for line in reversed(state.log_history) if any(name.startswith("eval_") for name in line))
        if self._args.load_best_model_at_end and "eval_failed" in next(evaluations, {}):
            best = state.best_model_checkpoint
            logger.warning("The last model has no score, so it is the one that is kept. The best with one: %s.", best)
        elif self._args.load_best_model_at_end and state.best_model_checkpoint:
            self._weights_torn, self._model_saved = True, False  # they are no longer the last step's
            restore_weights(trainer.model, state.best_model_checkpoint)
            trainer.kept_step = state.best_global_step
        self._save_model()
        with trainer.stops.together(interruptible=False):
            trainer.create_model_card()  # again, since the model may have been saved before its last evaluation
        if not has_adapters(trainer.model):  # so that an adapter trained on it next names the right base
            trainer.model.config.name_or_path = trainer.model.name_or_path = str(self._folder.resolve())
        steps, totals = state.global_step - self._first_step, gather_object([self._total_loss])
        prompts = steps * self._checkpointer.record.identity["prompts per step"]
        metrics = speed_metrics("train", self._began, prompts, steps)
        metrics["train_loss"] = sum(totals) / len(totals) / max(steps, 1)
        self._log(metrics if steps else {"train_runtime": metrics["train_runtime"]})
        self.notify("on_train_end")
        self.output = TrainOutput(state.global_step, metrics["train_loss"], metrics)

    def _stop(self, error: BaseException) -> None:
        """Saves the last finished step if it can, and says how to go on."""
        args, step, is_signal = self._args, self._trainer.state.global_step, not isinstance(error, Exception)
        line = f"Stopped after step {step}."
        wanted = args.save_strategy != "no" or (is_signal and args.enable_jit_checkpoint)
        control = self._trainer.control
        is_news = step > self._saved_step or (step and (control.should_evaluate or control.should_save))
        if wanted and is_news and not isinstance(error, DivergedError):
            try:
                self._rescue(args.world_size == 1 or self._trainer.stops.is_shared(error))
            except Exception as failure:
                line = f"Stopped after step {step}, which could not be saved: {failure}."
        line += f" The trained model is in {self._folder}." * self._model_saved
        if self._checkpoint is None:
            line += " There is no checkpoint."
        elif args.save_only_model or isinstance(error, DivergedError):
            line += f" The last checkpoint is {self._checkpoint}, which can be a new run's model."
        else:
            name = "latest" if [self._checkpoint] == run_folder.checkpoints(self._folder)[-1:] else self._checkpoint
            line += f" To go on from {self._checkpoint}, run the same command with --resume_from_checkpoint {name}."
        with suppress(PoliaError):
            if args.should_save:
                self._checkpointer.record.write(self._folder, stopped=step)
        logger.warning("%s", line) if is_signal else error.add_note(line)

    def _rescue(self, all_ranks_are_here: bool) -> None:
        if self._weights_torn:
            raise PoliaError("the weights were being changed")
        self._trainer.model.zero_grad()
        self._trainer.sampler.sleep()
        if all_ranks_are_here:
            self._checkpoint = self._checkpointer.save("stop")
            return
        if self._args.shard:
            raise PoliaError("the other processes hold parts of the weights, and cannot be reached")
        # Each rank has it all, so the first to get here saves. The others wait, or the launcher would end that one.
        done = self._folder / _RESCUE_LOCK
        with FileLock(f"{done}.lock"):
            if not done.exists():
                done.write_text(str(self._checkpointer.save("stop", alone=True)), encoding="utf-8")
            self._checkpoint = Path(done.read_text(encoding="utf-8"))

    def _report(self) -> None:
        if self._args.should_save and (report := try_report(self._folder)):
            logger.info("The run's report is %s.", report)
