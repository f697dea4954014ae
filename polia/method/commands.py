"""`polia train`, `polia warmup` and `polia plan`."""

import logging
import runpy
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module

from ..data.options import Inputs
from ..errors import PoliaError
from ..scoring.judge_options import JudgeOptions
from ..settings.parser import parse_settings
from ..training import plan_command
from .config import PoliaConfig
from .polia import Polia, PoliaTrainer
from .rewards import BUILT_IN_REWARDS, Reward, format_reward
from .warmup import Warmup, WarmupConfig, WarmupTrainer

logger = logging.getLogger(__name__)


@dataclass
class TrainInputs(JudgeOptions, Inputs):
    rewards: list[str] = field(
        default_factory=lambda: list(BUILT_IN_REWARDS),
        metadata={"help": "answer, format, judge, or your own as file.py:function or module:function."},
    )

    def reward_functions(self) -> list[Reward]:
        if "judge" not in self.rewards and self.names_judge:
            raise PoliaError("judge_url and judge_model have no effect unless judge is among the rewards")
        return [self.judge() if name == "judge" else _find_reward(name) for name in self.rewards]


def train(arguments: Sequence[str]) -> None:
    inputs, config = parse_settings("polia train", arguments, TrainInputs, PoliaConfig)
    rewards = inputs.reward_functions()
    PoliaTrainer(inputs.model, config, inputs.rows(), inputs.eval_rows(), rewards=rewards).train()
    logger.info("The model and metrics.jsonl are in %s.", config.output_dir)


def warmup(arguments: Sequence[str]) -> None:
    inputs, config = parse_settings("polia warmup", arguments, Inputs, WarmupConfig)
    WarmupTrainer(inputs.model, config, inputs.rows(), inputs.eval_rows()).train()
    logger.info("Warmed up. Continue with: polia train --model %s", config.output_dir)


def plan(arguments: Sequence[str]) -> None:
    """Of `polia train`, or with `warmup` as the first word, of that."""
    if list(arguments[:1]) == ["warmup"]:
        plan_command.main("polia", arguments[1:], Inputs, WarmupConfig, lambda _, args: Warmup(args))
        return

    def make(inputs: TrainInputs, args: PoliaConfig) -> Polia:
        return Polia(args, [format_reward] * len(inputs.rewards))  # rewards take no GPU memory, so none is loaded

    plan_command.main("polia", arguments, TrainInputs, PoliaConfig, make)


def _find_reward(name: str) -> Reward:
    if name in BUILT_IN_REWARDS:
        return BUILT_IN_REWARDS[name]
    home, _, function = name.rpartition(":")
    if not home:
        raise PoliaError(f"reward {name} is not one of {', '.join(BUILT_IN_REWARDS)}, judge, nor file.py:function")
    try:
        names = runpy.run_path(home) if home.endswith(".py") else vars(import_module(home))
    except (ImportError, OSError) as error:
        raise PoliaError(f"reward {name} cannot be loaded: {error}") from error
    if not callable(names.get(function)):
        raise PoliaError(f"{home} has no function {function}")
    return names[function]
