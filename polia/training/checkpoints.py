"""Writes and restores checkpoints. They have one layout, whatever the number of ranks and whether they shard."""

import copy
import json
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerState
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_pt_utils import safe_globals

from .. import run_folder
from ..errors import PoliaError
from ..files import STAGING, staged, writing
from ..models.fingerprint import fingerprint
from ..models.prompts import Prompt
from ..models.sharding import full_tensor, is_sharded, placed_like
from ..models.source import Source
from ..models.storage import gather_weights, restore_weights, write_weights
from .method import AuxModel
from .model_card import write_model_card
from .offload import load_in_parts
from .record import RunRecord

_AUX_MODELS_FILE = "companions.json"
_IN_FLIGHT_FILE = "in_flight.json"
_KEPT_FOR_SAFETY = 2


class Checkpointer:
    record: RunRecord

    def __init__(self, trainer: Any, aux_models: dict[str, AuxModel]) -> None:
        """Before any model is sharded."""
        self._trainer, self._args = trainer, trainer.args
        pickle.dumps(trainer.args)  # settings that cannot be saved fail now, and not after the training
        self._source = Source.of("" if trainer.args.lora_rank else trainer.model.name_or_path)
        self._emas = {name: aux.model for name, aux in aux_models.items() if aux.is_ema}
        self._aux_ids = {name: "moving average" if x.is_ema else fingerprint(x.model) for name, x in aux_models.items()}
        if trainer.args.lora_rank:
            self._aux_ids["base model"] = trainer.model.base_fingerprint

    def mark(self) -> None:
        """Notes the sampler's state between two steps, for a checkpoint that is written after the next has failed."""
        self._random_state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        self._random_state["drafts"], self._in_flight = (
            self._trainer.sampler.backend.history,
            self._trainer.in_flight.state,
        )
        if self._args.device.type == "cuda":
            self._random_state["cuda"] = torch.cuda.get_rng_state()

    def save_model(self, folder: Path) -> None:
        """Every rank must call this."""
        weights = gather_weights(self._trainer.model, keep=self._args.should_save)
        with self._trainer.stops.together(interruptible=False):
            if self._args.should_save:
                with staged(folder, run_folder.MODEL_MARKERS) as draft:
                    self._write_model(weights, draft, folder)

    def _write_model(self, weights: dict[str, Tensor], folder: Path, destination: Path | None = None) -> None:
        write_weights(self._trainer.model, weights, folder, self._source)
        self._trainer.processing_class.save_pretrained(folder)
        write_model_card(self._trainer, folder, destination or folder)
        args = copy.copy(self._args)
        args.hub_token = None  # the folder is often uploaded
        _save(args, folder / TRAINING_ARGS_NAME)

    def save(self, reason: str, *, alone: bool = False) -> Path:
        """Every rank must call this, unless the one that does is `alone`, with a model that is not sharded."""
        trainer, args, writes = self._trainer, self._args, alone or self._args.should_save
        checkpoint = Path(args.output_dir) / f"checkpoint-{trainer.state.global_step}"
        draft = checkpoint.parent / STAGING / checkpoint.name

        @contextmanager
        def part() -> Iterator[None]:
            """All ranks learn of a failed write, before the next collective."""
            with writing(checkpoint) if alone else trainer.stops.together(interruptible=False), writing(checkpoint):
                yield

        try:
            self._write_all(draft, part, writes, alone)
            with part():
                self.locate_best(checkpoint)
                if writes:
                    self._write_state(draft, reason, checkpoint)
                    run_folder.publish(checkpoint)
                    self._rotate(checkpoint)
        finally:
            if writes:
                run_folder.clear_staging(checkpoint.parent)
        return checkpoint

    def _write_all(
        self, draft: Path, part: Callable[[], AbstractContextManager[None]], writes: bool, alone: bool
    ) -> None:
        """One thing at a time, so that the host holds no more than that."""
        trainer, args = self._trainer, self._args
        for name, model in {"": trainer.model, **self._emas}.items():
            weights = gather_weights(model, keep=writes)
            with part():
                if writes:
                    (draft / name).mkdir(parents=True, exist_ok=True)
                    write_weights(model, weights, draft / name, self._source) if name else self._write_model(
                        weights, draft
                    )
            del weights
        if args.save_only_model:
            return
        own = [(self._random_state_name, self._random_state)]
        files = dict(own if alone else gather_object(own))
        files |= {OPTIMIZER_NAME: self._optimizer_state(writes), SCHEDULER_NAME: trainer.lr_scheduler.state_dict()}
        files |= {SCALER_NAME: trainer.updater.scaler.state_dict()} if args.fp16 else {}
        with part():
            for name, content in files.items() if writes else ():
                _save(content, draft / name)

    def _optimizer_state(self, keep: bool) -> Any:
        def on_host(value: Any) -> Any:
            gathered = full_tensor(value) if isinstance(value, Tensor) else value
            return (gathered.cpu() if isinstance(value, Tensor) else value) if keep else None

        saved = self._trainer.optimizer.state_dict()
        if is_sharded(self._trainer.model):
            states = sorted(saved["state"].items())
            saved["state"] = {index: {name: on_host(x) for name, x in state.items()} for index, state in states}
        return saved

    def _write_state(self, draft: Path, reason: str, replaced: Path) -> None:
        trainer = self._trainer
        trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=self._stateful()).stateful_callbacks
        trainer.state.save_to_json(draft / TRAINER_STATE_NAME)
        (draft / _AUX_MODELS_FILE).write_text(json.dumps(self._aux_ids), encoding="utf-8")
        if self._in_flight:
            (draft / _IN_FLIGHT_FILE).write_text(json.dumps(self._in_flight), encoding="utf-8")
        owed = [flag for flag in ("should_evaluate", "should_save") if reason == "stop" and vars(trainer.control)[flag]]
        was_due = replaced.is_dir() and (run_folder.read_record(replaced) or {}).get("reason") in ("schedule", None)
        self.record.write(draft, reason="schedule" if was_due else reason, owed=owed)

    def _stateful(self) -> list[Any]:
        return [x for x in self._trainer.callback_handler.callbacks if isinstance(x, ExportableState)]

    @property
    def _random_state_name(self) -> str:
        return f"rng_state_{self._args.process_index}.pth" if self._args.world_size > 1 else "rng_state.pth"

    def _rotate(self, newest: Path) -> None:
        """The newest and the best always stay."""
        kept, every = {str(newest), self._trainer.state.best_model_checkpoint}, run_folder.checkpoints(newest.parent)
        reasons = {path: (run_folder.read_record(path) or {}).get("reason") for path in every}
        surplus = [path for path in every if reasons[path] in ("timer", "stop")][:-_KEPT_FOR_SAFETY]
        surplus = [path for path in every if (path in surplus or reasons[path] == "best") and str(path) not in kept]
        if (limit := self._args.save_total_limit or 0) > 0:
            others = [path for path in every if path not in surplus and str(path) not in kept]
            surplus += others[: max(len(every) - len(surplus) - limit, 0)]
        run_folder.remove(surplus)

    def locate_best(self, being_written: Path | None = None) -> None:
        """The state holds a path, and the folder may have moved since."""
        state = self._trainer.state
        best = Path(self._args.output_dir) / f"checkpoint-{state.best_global_step}"
        if best.is_dir() or best == being_written:
            state.best_model_checkpoint = str(best)
        elif not ((earlier := Path(state.best_model_checkpoint or "")).name == best.name and earlier.is_dir()):
            # A score with no checkpoint would keep every later one from being the best.
            state.best_model_checkpoint = state.best_metric = state.best_global_step = None

    def restore(self, checkpoint: Path) -> None:
        trainer = self._trainer
        for name in (_AUX_MODELS_FILE, OPTIMIZER_NAME, SCHEDULER_NAME):
            if not (checkpoint / name).is_file():
                raise PoliaError(f"{checkpoint} cannot be resumed: it has no {name}. It can be a new run's model")
        saved = json.loads((checkpoint / _AUX_MODELS_FILE).read_text(encoding="utf-8"))
        for name in sorted(saved.keys() | self._aux_ids.keys()):
            if saved.get(name) != self._aux_ids.get(name):
                raise PoliaError(
                    f"{checkpoint} was trained with another {name}; resume with the models and settings of the "
                    "first command, not with the checkpoint as the model"
                )
        for name, model in {"": trainer.model, **self._emas}.items():
            restore_weights(model, checkpoint / name)
        self._restore_optimizer(checkpoint)
        trainer.state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)
        if not self.record.scores_alike:
            trainer.state.best_global_step = None
        self.locate_best()
        for callback in self._stateful() if self._args.restore_callback_states_from_checkpoint else ():
            if states := trainer.state.stateful_callbacks.get(type(callback).__name__):
                vars(callback).update(vars(callback.from_state(states.pop(0) if isinstance(states, list) else states)))
        if (checkpoint / _IN_FLIGHT_FILE).is_file():
            carried = json.loads((checkpoint / _IN_FLIGHT_FILE).read_text(encoding="utf-8"))
            with trainer.stops.together():
                trainer.in_flight.restore(carried, trainer.state.global_step, self._prepared_prompt)
        # A rank that is new, or that was gone when the checkpoint was written, goes on from its seed.
        if (checkpoint / self._random_state_name).is_file():
            with safe_globals():
                state = torch.load(checkpoint / self._random_state_name, weights_only=True)
            trainer.sampler.backend.history = state.get("drafts", ())
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])
            torch.set_rng_state(state["cpu"])
            if self._args.device.type == "cuda" and (own := state.get("cuda")) is not None:
                torch.cuda.set_rng_state(own[self._args.device.index] if isinstance(own, list) else own)

    def _prepared_prompt(self, index: int, epoch: int) -> Prompt | None:
        rows, rng = self._trainer.rows, random.Random(f"views {self._args.seed} row {index}")
        prompt = rows.prompt(index, epoch)
        return prompt and rows.attempt(index, lambda: self._trainer.method.prepare(prompt, rng))

    def _restore_optimizer(self, checkpoint: Path) -> None:
        def settings(groups: list[dict[str, Any]]) -> list[Any]:
            names = "initial_lr", "weight_decay", "eps", *["betas"] * ("max_momentum" not in groups[0])  # if not cycled
            return [[len(group["params"]), *(group.get(name) for name in names)] for group in groups]

        optimizer = self._trainer.optimizer
        saved = torch.load(checkpoint / OPTIMIZER_NAME, "cpu", mmap=is_sharded(self._trainer.model), weights_only=True)
        if settings(saved["param_groups"]) != settings(optimizer.param_groups):
            raise PoliaError(
                f"{checkpoint} has another learning rate, other optimiser settings or other trained weights, which "
                "a resume would keep; to change them, start a new run with the checkpoint as its model"
            )
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for index, state in saved["state"].items():
            for name, value in state.items():
                if isinstance(value, Tensor) and is_sharded(self._trainer.model):
                    # A copy, since the mapped file may be deleted.
                    state[name] = placed_like(weights[index], value).clone()
        load_in_parts(optimizer, saved) if self._args.offload_optimizer else optimizer.load_state_dict(saved)
        self._trainer.lr_scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER_NAME, weights_only=True))
        if (checkpoint / SCALER_NAME).is_file():
            self._trainer.updater.scaler.load_state_dict(torch.load(checkpoint / SCALER_NAME, weights_only=True))


def _save(content: object, path: Path) -> None:
    with writing(path), path.open("wb") as file:  # given a path, torch would not say why a write failed
        torch.save(content, file)
