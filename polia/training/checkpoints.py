"""What a checkpoint needs beyond `transformers.Trainer`'s, so that a resumed run is the same run."""

import hashlib
import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, Trainer

from ..errors import PoliaError
from ..models.loading import load_model

_COMPANIONS_FILE = "companions.json"
_SAMPLED_PER_WEIGHT = 1024


def fingerprint(model: PreTrainedModel) -> str:
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().flatten()[:_SAMPLED_PER_WEIGHT].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def restore_weights(model: PreTrainedModel, folder: str | Path) -> None:
    """Trainer's own loader skips weights that were saved under other names: for Qwen2.5-VL, nearly all."""
    try:
        model.load_state_dict(load_model(folder).state_dict())
    except RuntimeError as error:
        raise PoliaError(f"{folder} is a checkpoint of another model: {error!s:.200}") from error


class ResumableTrainer(Trainer):
    def companions(self) -> dict[str, str]:
        """An identity for each other model that the loss depends on. A resume must bring the same ones."""
        return {}

    def save_companions(self, checkpoint: Path) -> None:
        (checkpoint / _COMPANIONS_FILE).write_text(json.dumps(self.companions()), encoding="utf-8")

    def load_companions(self, checkpoint: Path) -> None:
        if not (checkpoint / _COMPANIONS_FILE).is_file():
            raise PoliaError(f"{checkpoint} is not a whole checkpoint: it has no {_COMPANIONS_FILE}")
        saved, own = json.loads((checkpoint / _COMPANIONS_FILE).read_text(encoding="utf-8")), self.companions()
        for name in sorted(saved.keys() | own.keys()):
            if saved.get(name) != own.get(name):
                raise PoliaError(
                    f"{checkpoint} was trained with another {name}; resume with the models and settings of the "
                    "first command, not with the checkpoint as the model"
                )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        checkpoint = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
        checkpoint.mkdir(parents=True, exist_ok=True)
        self.save_companions(checkpoint)
        super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.load_companions(Path(resume_from_checkpoint))
        restore_weights(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        restore_weights(self.model, self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        def settings() -> list[Any]:
            names = "initial_lr", "weight_decay", "betas", "eps"
            return [[group.get(name) for name in names] for group in self.optimizer.param_groups]

        asked = settings()
        super()._load_optimizer_and_scheduler(checkpoint)
        if settings() != asked:
            raise PoliaError(
                f"{checkpoint} has another learning rate or other optimiser settings, which a resume would keep; "
                "to change them, start a new run with the checkpoint as its model"
            )
