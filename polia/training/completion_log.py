"""Sends one sampled group to TensorBoard or W&B with each line of the log."""

import textwrap
from itertools import repeat
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import TensorBoardCallback, WandbCallback

from .batches import Batch


class CompletionLog(TrainerCallback):
    def __init__(self, callbacks: list[TrainerCallback]) -> None:
        """`callbacks` has the loggers."""
        self._callbacks, self._rows = callbacks, list[tuple[str, str, float | None]]()

    def offer(self, batch: Batch) -> None:
        rewards = batch.metrics.get("reward") or repeat(None)
        self._rows = [
            (x.prompt.row.question, x.text, reward) for x, reward in zip(batch.groups[0], rewards, strict=False)
        ]

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        rows, self._rows = self._rows, []
        for logger in self._callbacks if rows and state.is_world_process_zero else ():
            if isinstance(logger, TensorBoardCallback) and logger.tb_writer is not None:
                texts = (f"[{'' if reward is None else f'reward {reward:.3g}'}] {text}" for _, text, reward in rows)
                # TensorBoard renders Markdown, in which an indented block stays text.
                block = textwrap.indent("\n\n".join([rows[0][0], *texts]), "    ", lambda _: True)
                logger.tb_writer.add_text("completions", block, state.global_step)
            elif isinstance(logger, WandbCallback):
                import wandb

                table = wandb.Table(["question", "completion", "reward"], data=list(map(list, rows)))
                wandb.log({"completions": table, "train/global_step": state.global_step})
