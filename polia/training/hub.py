"""Uploads the model and its checkpoints, as `push_to_hub` and `hub_strategy` ask."""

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


def push_model(
    trainer: Any,
    message: str | None,
    blocking: bool,
    token: str | None = None,
    revision: str | None = None,
    **card: Any,
) -> Any:
    """Every rank must call this. `card` goes to the model card."""
    args, token, private = trainer.args, token or trainer.args.hub_token, card.pop("private", None)
    trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
    if trainer.hub_model_id is None:
        trainer.init_hf_repo(token=token, **{} if private is None else {"private": private})
    trainer.checkpointer.save_model(Path(args.output_dir))
    if not args.should_save:
        return None
    trainer.create_model_card(**{"model_name": trainer.hub_model_id.rpartition("/")[2]} | card)
    if trainer.push_in_progress:
        trainer.push_in_progress.wait_until_done()
    api: Any = HfApi(token=token)
    return api.upload_folder(
        repo_id=trainer.hub_model_id,
        folder_path=args.output_dir,
        commit_message=message,
        revision=revision or args.hub_revision,
        ignore_patterns=["_*", ".*", "checkpoint-*", "superseded-*"],
        run_as_future=not blocking,
    )
