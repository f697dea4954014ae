"""What checkpoints need beyond `transformers.Trainer`'s, so that a resumed run is the same run."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import get_last_checkpoint

from ..errors import PoliaError
from ..models.adapters import has_adapters
from ..models.sharding import full_tensor, is_sharded, placed_like
from ..models.storage import restore_weights, save_weights
from . import run_folder

LATEST = "latest"
_AUX_MODELS_FILE = "companions.json"


class ResumableTrainer(Trainer):
    """A checkpoint has one layout, whatever the number of ranks and whether the model is sharded."""

    # An identity for each other model that the loss depends on. A resume must bring the same ones.
    aux_models: dict[str, str]
    _staging = False
    _random_state_from: str | None = None

    def identity(self) -> dict[str, Any]:
        """What must not change between a checkpoint and its resume, or the rows' order would be lost."""
        raise NotImplementedError

    def train(self, resume_from_checkpoint: str | bool | None = None, **options: Any) -> Any:
        """Trains, and then saves the model and its processor into the output folder."""
        folder, self._identity = Path(self.args.output_dir), self.identity()
        with run_folder.sole_writer(folder) if self.args.should_save else nullcontext():
            self.accelerator.wait_for_everyone()
            checkpoint = self._starting_point(resume_from_checkpoint or self.args.resume_from_checkpoint, folder)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                run_folder.write_identity(folder, self._identity)
            self._random_state_from = checkpoint
            result = super().train(checkpoint, **options)
            self.save_model()
        if not has_adapters(self.model):  # so that an adapter trained on it next names the right base
            self.model.config.name_or_path = self.model.name_or_path = str(folder.resolve())
        return result

    def _starting_point(self, resume: str | bool | None, folder: Path) -> str | None:
        checkpoint = get_last_checkpoint(str(folder)) if resume in (True, LATEST) else resume and str(resume)
        if checkpoint:
            if not (Path(checkpoint) / TRAINER_STATE_NAME).is_file():
                raise PoliaError(f"{checkpoint} is not a checkpoint: it has no {TRAINER_STATE_NAME}")
            run_folder.check_identity(Path(checkpoint), self._identity)
            if Path(checkpoint).resolve().parent == folder.resolve():
                return checkpoint
        elif resume is True:
            raise PoliaError(f"{folder} holds no checkpoint to resume from")
        elif (
            resume == LATEST
            and not run_folder.holds_model(folder)
            and run_folder.check_identity(folder, self._identity)
        ):
            return None  # this run, killed before its first checkpoint
        run_folder.refuse_used_folder(folder)
        return checkpoint or None

    def _run_epoch(self, *args: Any, **options: Any) -> None:
        self._locate_best()
        # Trainer would take one more step when a finished run is resumed in mid-epoch.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **options)

    def _locate_best(self, *, saving: bool = False) -> None:
        """The state holds a path, and the folder may have moved since."""
        best = Path(self.args.output_dir) / f"checkpoint-{self.state.best_global_step}"
        if best.is_dir() or (saving and self.state.best_global_step == self.state.global_step):
            self.state.best_model_checkpoint = str(best)

    def restore_random_state(self) -> None:
        """Trainer would do this after the step's rollouts and rewards, and not before them."""
        self._load_rng_state(self._random_state_from)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        pending, self._random_state_from = self._random_state_from, None
        super()._load_rng_state(pending)

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Every rank must call this."""
        folder = Path(output_dir or self.args.output_dir)
        save_weights(self.model, folder, write=self.args.should_save)
        if self.args.should_save:
            self.processing_class.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def save_aux_models(self, checkpoint: Path) -> None:
        if self.args.should_save:
            (checkpoint / _AUX_MODELS_FILE).write_text(json.dumps(self.aux_models), encoding="utf-8")

    def load_aux_models(self, checkpoint: Path) -> None:
        saved, own = json.loads((checkpoint / _AUX_MODELS_FILE).read_text(encoding="utf-8")), self.aux_models
        for name in sorted(saved.keys() | own.keys()):
            if saved.get(name) != own.get(name):
                raise PoliaError(
                    f"{checkpoint} was trained with another {name}; resume with the models and settings of the "
                    "first command, not with the checkpoint as the model"
                )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        checkpoint = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
        draft = run_folder.staging(checkpoint.parent) / checkpoint.name
        self._staging = True
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self._staging = False
        self.save_aux_models(draft)
        self._locate_best(saving=True)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            self.state.save_to_json(draft / TRAINER_STATE_NAME)
            run_folder.write_identity(draft, self._identity)
            run_folder.publish(checkpoint)
            if self.args.push_to_hub:
                self._push_from_checkpoint(str(checkpoint))
            run_folder.drop_old_checkpoints(checkpoint, self.args.save_total_limit, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()

    def _get_output_dir(self, trial: Any) -> str:
        return str(run_folder.staging(Path(self.args.output_dir))) if self._staging else self.args.output_dir

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._staging:  # the upload runs in the background, by which time a draft has moved
            super()._push_from_checkpoint(checkpoint_folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        checkpoint = Path(resume_from_checkpoint)
        for name in (_AUX_MODELS_FILE, OPTIMIZER_NAME, SCHEDULER_NAME):
            if not (checkpoint / name).is_file():
                raise PoliaError(f"{checkpoint} cannot be resumed: it has no {name}. It can be a new run's model")
        self.load_aux_models(checkpoint)
        restore_weights(self.model, checkpoint)

    def _load_best_model(self) -> None:
        restore_weights(self.model, self.state.best_model_checkpoint)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        saved, write = self.optimizer.state_dict(), self.args.should_save
        if is_sharded(self.model):
            # One tensor at a time, and kept only where it is written.
            saved["state"] = {
                index: {name: _on_host(value, write) for name, value in state.items()}
                for index, state in sorted(saved["state"].items())
            }
        if write:
            torch.save(saved, Path(output_dir) / OPTIMIZER_NAME)
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir) / SCHEDULER_NAME)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        def settings(groups: list[dict[str, Any]]) -> list[Any]:
            names = "initial_lr", "weight_decay", "betas", "eps"
            return [[len(group["params"]), *(group.get(name) for name in names)] for group in groups]

        saved = torch.load(Path(checkpoint) / OPTIMIZER_NAME, "cpu", mmap=True, weights_only=True)
        if settings(saved["param_groups"]) != settings(self.optimizer.param_groups):
            raise PoliaError(
                f"{checkpoint} has another learning rate, other optimiser settings or other trained weights, which "
                "a resume would keep; to change them, start a new run with the checkpoint as its model"
            )
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for index, state in saved["state"].items():
            for name, value in state.items():
                if isinstance(value, Tensor):
                    # A copy, since the mapped file may be deleted.
                    state[name] = placed_like(weights[index], value).clone()
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint) / SCHEDULER_NAME, weights_only=True))


def _on_host(value: Any, keep: bool) -> Any:
    if not isinstance(value, Tensor):
        return value
    gathered = full_tensor(value)
    return gathered.cpu() if keep else None
