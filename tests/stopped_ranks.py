"""Runs in which the second rank alone is stopped, during step 2: torchrun -m tests.stopped_ranks FOLDER"""

import os
import signal
import sys
from pathlib import Path

from transformers import TrainerCallback

from tests import ranks, trainers

RANK = int(os.environ["RANK"])


class Logger(TrainerCallback):
    def __init__(self, fails):
        self._fails = fails

    def on_log(self, *_, **__):
        if self._fails:
            raise KeyError("a mistake")


def make_trainer(folder, mode, cause):
    def length_reward(completions, rows):
        if RANK and trainer.state.global_step == 1 and cause == "signal":
            signal.raise_signal(signal.SIGTERM)
        if RANK and trainer.state.global_step == 1 and cause == "reward":
            raise KeyError("a mistake")
        return trainers.length_reward(completions, rows)

    trainer = ranks.make_trainer(folder, "polia", 2, shard=mode == "fsdp", rewards=[length_reward], save_steps=500)
    trainer.add_callback(Logger(RANK and cause == "logger"))
    return trainer


def main(folder):
    for mode in ("ddp", "fsdp"):
        for cause in ("none", "signal", "reward", *["logger"] * (mode == "fsdp")):
            run = folder / f"{mode}-{cause}"
            try:
                make_trainer(run, mode, cause).train()
            except (SystemExit, Exception) as error:
                (run / f"error-{RANK}").write_text(type(error).__name__)
                make_trainer(run, mode, "none").train("latest")
    trainer = make_trainer(folder / "backward", "ddp", "none")
    fails = trainer.model.get_decoder().layers[0].mlp.up_proj.weight
    fails.register_hook(lambda gradient: 1 / 0 if RANK and trainer.state.global_step == 1 else gradient)
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
