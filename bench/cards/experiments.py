"""The two experiments. Each gives every arm's predictions on the test photographs, by seed."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from polia import PoliaConfig, PoliaTrainer, WarmupConfig, WarmupTrainer, load_rows
from polia.evaluation.predictions import describe_output, describe_row, score
from polia.method.rewards import BUILT_IN_REWARDS
from polia.replay.vision_cache import VisionCache
from polia.run_folder import holds_model
from vzero import VZeroConfig, VZeroTrainer

from ..ablations.arms import keep
from .mosaics import mosaic_rows, single_cards, with_crop

SEEDS = [0, 1, 2]
# A CPU that lacks bf16 emulates it, many times more slowly than it runs fp32.
_HAS_BF16 = torch.cuda.is_available() or torch.cpu.get_capabilities().get("avx512_bf16", False)
_COMMON = {"freeze_vision": True, "bf16": _HAS_BF16, "rollout": "transformers", "eval_on_start": False}
WARM_START = {"image_range": [0, 0.7], "box_grid": 20, "eval_strategy": "no"}
WARM_START |= {"num_train_epochs": 4, "learning_rate": 3e-4, "warmup_steps": 20}
WARM_START |= {"instruction": "Give its bbox_2d, then <answer></answer>."}
_ARM = {
    "eval_strategy": "no",
    "save_strategy": "no",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 1,
}
REINFORCEMENT = {"image_range": [0.7, 1], "max_completion_length": 64, "kl_coef": 0.0}
REINFORCEMENT |= {"max_steps": 32, "learning_rate": 3e-5}
TEACHER = {"instruction": "", "num_train_epochs": 3, "learning_rate": 1e-4, "warmup_steps": 5, "eval_strategy": "no"}
DISTILLATION = {"num_train_epochs": 1, "learning_rate": 2e-5, "max_completion_length": 8}
# Each method's first arm is the one that the others are compared with.
POLIA_ARMS = {
    "GRPO": (("answer", "format"), {"omega": 0.0}),
    "GRPO with the boxes reward": (("answer", "format", "boxes"), {"omega": 0.0}),
    "POLIA": (("answer", "format"), {}),
}
VZERO_ARMS = {"no gate": {"gate": "off"}, "V-Zero": {}}


@dataclass
class Setup:
    cards: Path
    folder: Path
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    changes: dict = field(default_factory=dict)  # to every run's settings, for a trial
    # The tower is frozen and the arms see the same images, so it runs once for them all.
    cache: VisionCache = field(default_factory=lambda: VisionCache(4e9))

    def settings(self, run, *tables):
        return {"output_dir": str(run)} | _COMMON | {k: v for table in tables for k, v in table.items()} | self.changes

    def warm_start(self, settings, *rows):
        if not holds_model(start := self.folder / "model"):
            WarmupTrainer(self.model, WarmupConfig(**self.settings(start, settings)), *rows).train("latest")
        return start

    def predictions(self, name, make_trainer, rows, trains=True):
        """Made once, and then read from the folder."""

        def work(run):
            trainer = make_trainer(run)
            trainer.model.vision_cache = self.cache
            if isinstance(trainer, VZeroTrainer):
                trainer.method.teacher.model.vision_cache = self.cache
            if trains:
                trainer.train()
            trainer.sampler.sync_weights()
            return [_prediction(rollout) for rollout in trainer.evaluator.answer(list(rows))]

        self.folder.mkdir(parents=True, exist_ok=True)
        keep(path := self.folder / f"{'-'.join(name.lower().split())}.json", work)
        return json.loads(path.read_text())


def _prediction(rollout):
    record = describe_row(rollout.prompt.row, "", ()) | {"size": rollout.prompt.image_size}
    return score(record, describe_output(rollout), thinking=False)


def polia_experiment(setup, seeds):
    train, test = (load_rows(f"{setup.cards}:{split}", questions=["which"]) for split in ("train", "test"))
    start = setup.warm_start(WARM_START, train)

    def trainer(arm, seed, run):
        rewards, changes = POLIA_ARMS[arm]
        config = PoliaConfig(**setup.settings(run, _ARM, REINFORCEMENT, changes), seed=seed)
        return PoliaTrainer(start, config, train, rewards=[BUILT_IN_REWARDS[name] for name in rewards])

    before = {"warm start": setup.predictions("warm start", partial(trainer, "GRPO", 0), test, trains=False)}
    return before, _run_arms(setup, POLIA_ARMS, seeds, trainer, test)


def vzero_experiment(setup, seeds):
    """Half of the training photographs teach the model to read a crop. The other half come with no answers."""
    cards, test = single_cards(f"{setup.cards}:train"), mosaic_rows(single_cards(f"{setup.cards}:test"), repeats=3)
    taught, train = (mosaic_rows(cards[half::2]) for half in (0, 1))
    start = setup.warm_start(TEACHER, list(map(with_crop, taught)))

    def trainer(arm, seed, run):
        config = VZeroConfig(**setup.settings(run, _ARM, DISTILLATION, VZERO_ARMS[arm]), seed=seed)
        return VZeroTrainer(start, config, train, teacher="self")

    views = {"warm start": test, "the teacher with the crop": list(map(with_crop, test))}
    untrained = partial(trainer, "V-Zero", 0)
    before = {name: setup.predictions(name, untrained, load_rows(rows), trains=False) for name, rows in views.items()}
    return before, _run_arms(setup, VZERO_ARMS, seeds, trainer, load_rows(test))


def _run_arms(setup, arms, seeds, trainer, test):
    runs = {arm: [] for arm in arms}
    for seed in seeds:
        for arm in arms:
            runs[arm].append(setup.predictions(f"{arm} {seed}", partial(trainer, arm, seed), test))
    return runs


EXPERIMENTS = {"polia": polia_experiment, "vzero": vzero_experiment}
