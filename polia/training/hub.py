"""Uploads checkpoints in the background, as `push_to_hub` and `hub_strategy` ask."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers.utils import PushInProgress

_NOT_THE_MODEL = ["_*", "*.pt", "*.pth", "*/*", "trainer_state.json", "companions.json", "run.json"]


def push_checkpoint(trainer: Any, checkpoint: Path) -> None:
    args, earlier = trainer.args, trainer.push_in_progress or PushInProgress()
    if args.hub_strategy == "end" or not (args.hub_always_push or earlier.is_done()):
        return
    trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
    copy = {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}.get(args.hub_strategy.value)
    for place in ("", copy) if copy else ("",):
        job = HfApi(token=args.hub_token).upload_folder(
            repo_id=trainer.hub_model_id,
            folder_path=checkpoint,
            path_in_repo=place,
            commit_message=f"Training in progress, step {trainer.state.global_step}",
            revision=args.hub_revision,
            ignore_patterns=[] if place else _NOT_THE_MODEL,
            run_as_future=True,
        )
        earlier.jobs.append(job)
    trainer.push_in_progress = earlier
