"""What a run says of itself in `run.json`, where it starts from, and what a resume may change."""

import json
import logging
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from .. import run_folder
from ..data.fingerprint import digest
from ..errors import PoliaError
from ..files import read_text, write_whole
from ..models.loading import saved_prompt
from .method import Method
from .rows import CheckedRows

logger = logging.getLogger(__name__)

# Under others of these, the same completion would mean something else.
_MEANING = ("instruction", "system_prompt", "thinking", "box_frame")
# Under others of these, earlier scores say nothing about which model is best.
_SCORING = ("metric_for_best_model", "greater_is_better", "evaluation rows")
_INCIDENTAL = ("output_dir", "resume_from_checkpoint", "run_name", "local_rank", "logging_dir", "disable_tqdm")
# Left unset, these are chosen for the machine or the job, so whatever an earlier run had is no change of the user's.
_CHOSEN = (
    *("shard", "vllm_memory", "micro_batch_tokens", "eval_on_start"),
    *("ddp_find_unused_parameters", "ddp_broadcast_buffers"),
)
# Left unset, these stay as a resumed run had them. One that recorded no settings had the value here.
_FORMER_DEFAULTS = {"unmatched_penalty": 0.0}


class RunRecord:
    def __init__(self, rows: CheckedRows, method: Method, resume: str | Path | bool | None) -> None:
        """Finds the `checkpoint` to start from, if any. Raises if the folder or the checkpoint is another run's."""
        args = method.args
        folder, latest = Path(args.output_dir), str(resume).lower() in ("latest", "true")
        if latest:
            self.checkpoint = next(reversed(run_folder.checkpoints(folder)), None)
        else:
            self.checkpoint = Path(str(resume)) if resume and str(resume).lower() != "false" else None
        if self.checkpoint and not (self.checkpoint / TRAINER_STATE_NAME).is_file():
            raise PoliaError(f"{self.checkpoint} is not a checkpoint: it has no {TRAINER_STATE_NAME}")
        has_begun = run_folder.has_logged_steps(folder) and run_folder.read_record(folder)
        # This run, killed before its first checkpoint.
        self.restarts = bool(latest and not self.checkpoint and has_begun and not run_folder.holds_model(folder))
        if not (self.restarts or (self.checkpoint and self.checkpoint.resolve().parent == folder.resolve())):
            run_folder.refuse_used_folder(folder)

        source = folder if self.restarts else self.checkpoint
        saved, saved_rows = (source and run_folder.read_record(source)) or {}, source and _read_rows(source)
        if self.checkpoint and not saved_rows:
            rows.split_as_unrecorded()
        self._rows = rows.identify(saved_rows or None)
        self.identity = {
            "method": args.method,
            "rows": len(rows.kept),
            "row digest": digest(self._rows["fingerprints"]),
            "prompts per step": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
            **{name: getattr(args, name) for name in ("seed", "data_seed", "train_sampling_strategy")},
        }
        trained = saved_prompt(self.checkpoint) if self.checkpoint else {}
        if trained and args.method_prompt.instruction is None:  # the defaults may have changed since the run began
            for name in ("instruction", "system_prompt", "thinking"):
                if getattr(args, name) is None:
                    setattr(method.encoder.settings, name, trained.get(name))
        for name, former in _FORMER_DEFAULTS.items() if self.checkpoint else ():
            if getattr(args, name, former) is None:
                setattr(args, name, saved.get("settings", {}).get(name, former))
        settings = args.to_dict() | vars(method.encoder.settings) | method.settings
        self.settings = json.loads(json.dumps({x: settings[x] for x in settings if x not in _INCIDENTAL}, default=str))

        own = self.identity | ({"row digest": rows.digest_by_names()} if saved and not saved_rows else {})
        refused = _differences(saved, own)
        if self.checkpoint and not refused:  # its model has these, whichever release wrote it
            now = method.encoder.settings.apart_from(args.method_prompt)
            refused = _differences(*({name: side.get(name) for name in _MEANING} for side in (trained, now)))
        if refused:
            raise PoliaError(
                f"{source} holds another run ({'; '.join(refused)}). Resume with the first command's settings, or "
                "start a new run in another output_dir, with a checkpoint as its model"
            )
        self.notes: list[str] = []  # for the report
        self.scores_alike = not _differences(saved.get("settings", {}), {x: self.settings.get(x) for x in _SCORING})
        self.changes = saved.get("changes", []) if self.checkpoint else []
        given = {name: value for name, value in self.settings.items() if value is not None or name not in _CHOSEN}
        if self.checkpoint and (changed := _differences(saved.get("settings", {}), given)):
            self.changes.append(f"Resumed from {self.checkpoint.name} with other settings: {'; '.join(changed)}.")
            logger.warning("%s", self.changes[-1])

    def write(self, folder: Path, **more: Any) -> None:
        remarks = {"notes": self.notes, "changes": self.changes}
        run_folder.write_record(folder, self.identity | more | remarks | {"settings": self.settings})
        if "stopped" not in more:
            write_whole(folder / run_folder.ROWS_FILE, json.dumps(self._rows, separators=(",", ":")))


def _read_rows(folder: Path) -> dict[str, Any] | None:
    path = folder / run_folder.ROWS_FILE
    try:
        return json.loads(read_text(path)) if path.is_file() else None
    except json.JSONDecodeError:
        raise PoliaError(f"{path} is damaged") from None


def _differences(saved: dict[str, Any], own: dict[str, Any]) -> list[str]:
    return [f"{name} was {saved[name]!r}, now {now!r}" for name, now in own.items() if saved.get(name, now) != now]
