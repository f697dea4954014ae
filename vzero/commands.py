"""`vzero train`, `vzero plan` and `vzero prepare`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from polia.data.options import Inputs, Sources
from polia.evaluation.config import DecodingConfig
from polia.settings.parser import parse_settings
from polia.training import plan_command

from .config import VZeroConfig
from .method import VZero, VZeroTrainer
from .prepare import propose_boxes

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TrainInputs(Inputs):
    teacher: str = field(metadata={"help": "A hub id or a folder, or `self` for a copy of the model."})


def train(arguments: Sequence[str]) -> None:
    inputs, config = parse_settings("vzero train", arguments, TrainInputs, VZeroConfig)
    VZeroTrainer(inputs.model, config, inputs.rows(), inputs.eval_rows(), teacher=inputs.teacher).train()
    logger.info("The model and metrics.jsonl are in %s.", config.output_dir)


def plan(arguments: Sequence[str]) -> None:
    plan_command.main(
        "vzero", arguments, TrainInputs, VZeroConfig, lambda given, args: VZero(args, given.teacher, None)
    )


def prepare(arguments: Sequence[str]) -> None:
    sources, config = parse_settings("vzero prepare", arguments, Sources, DecodingConfig)
    propose_boxes(sources.model, sources.rows(), config)
