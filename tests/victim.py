"""The runs that `test_checkpoints.py` kills."""

import os
import random
import signal
import sys
import threading

import numpy as np
import torch
from transformers import TrainerCallback

from tests import trainers
from tests.vzero import trainers as vzero

STEPS = 24


def noisy_reward(completions, rows):
    """So that the result depends on every global random state."""
    return [random.random() + np.random.rand() + torch.rand(()).item() for _ in completions]


def make_trainer(folder, method):
    settings = {"max_steps": STEPS, "save_steps": 1, "save_total_limit": 1, "lr_scheduler_type": "cosine"}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "group_size": 3}
    if method == "polia":
        return trainers.make_trainer(folder, "idefics3", rewards=[noisy_reward], **settings)
    return vzero.make_trainer(folder, "idefics3", teacher="self", teacher_decay=0.5, updates_per_batch=2, **settings)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train(folder, method, seconds=None, file_operations=None):
    """Dies that long after training begins, or just before that many operations in the folder, or not at all."""
    torch.set_num_threads(1)
    trainer = make_trainer(folder, method)

    class Timer(TrainerCallback):
        def on_train_begin(self, *_, **__):
            if seconds is not None:
                threading.Timer(seconds, die).start()

    def count(event, arguments):
        nonlocal file_operations
        # Files in a folder that is being removed go by their bare names.
        if file_operations is not None and event in ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir"):
            file_operations -= event == "os.remove" or str(folder) in str(arguments[:1])
            if not file_operations:
                die()

    trainer.add_callback(Timer())
    sys.addaudithook(count)
    trainer.train("latest")
    if seconds is not None or file_operations is not None:
        die()
