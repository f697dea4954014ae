"""`polia train`, `polia warmup` and `polia plan`."""

import logging
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from ..data.options import Inputs
from ..errors import PoliaError
from ..settings.parser import parse_settings
from ..training import plan_command
from .config import PoliaConfig
from .options import TrainInputs
from .polia import Polia, PoliaTrainer
from .rewards import BUILT_IN_REWARDS, Reward, format_reward
from .warmup import Warmup, WarmupConfig, WarmupTrainer

logger = logging.getLogger(__name__)


def train(arguments: Sequence[str]) -> None:
    inputs, config = parse_settings("polia train", arguments, TrainInputs, PoliaConfig)
    rewards = reward_functions(inputs)
    PoliaTrainer(inputs.model, config, *inputs.train_and_eval_rows(), rewards=rewards).train()
    logger.info("The model and metrics.jsonl are in %s.", config.output_dir)


def warmup(arguments: Sequence[str]) -> None:
    inputs, config = parse_settings("polia warmup", arguments, Inputs, WarmupConfig)
    WarmupTrainer(inputs.model, config, *inputs.train_and_eval_rows()).train()
    logger.info("Warmed up. Continue with: polia train --model %s", config.output_dir)


def plan(arguments: Sequence[str]) -> None:
    def make(inputs: TrainInputs, args: PoliaConfig) -> Polia:
        return Polia(args, [format_reward] * len(inputs.rewards))  # rewards take no GPU memory, so none is loaded

    plan_command.main("polia", arguments, TrainInputs, PoliaConfig, make)


def plan_warmup(arguments: Sequence[str]) -> None:
    plan_command.main("polia", arguments, Inputs, WarmupConfig, lambda _, args: Warmup(args))


def reward_functions(inputs: TrainInputs) -> list[Reward]:
    if "judge" not in inputs.rewards and inputs.names_judge:
        raise PoliaError("judge_url and judge_model have no effect unless judge is among the rewards")
    return [inputs.judge() if name == "judge" else _find_reward(name) for name in inputs.rewards]


def _find_reward(name: str) -> Reward:
    if name in BUILT_IN_REWARDS:
        return BUILT_IN_REWARDS[name]
    home, _, function = (name, "", "compute_score") if name.endswith(".py") else name.rpartition(":")
    if not home:
        raise PoliaError(f"reward {name} is not one of {', '.join(BUILT_IN_REWARDS)}, judge, nor file.py:function")
    try:
        module = _run_file(Path(home).resolve()) if home.endswith(".py") else import_module(home)
    except (ImportError, OSError, SyntaxError) as error:
        raise PoliaError(f"reward {name} cannot be loaded: {error}") from error
    if not callable(found := getattr(module, function, None)):
        raise PoliaError(f"{home} has no function {function}")
    return found


@cache
def _run_file(path: Path) -> Any:
    """Once, however many of its functions are named."""
    sys.path.append(str(path.parent))  # last, so that a neighbour cannot stand in for a library that loads later
    spec: Any = spec_from_file_location(f"polia_reward_{len(sys.modules)}", path)
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
