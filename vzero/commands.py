"""`vzero train`, `vzero plan` and `vzero prepare`."""

import logging
from collections.abc import Sequence

from polia.data.options import Sources
from polia.evaluation.config import DecodingConfig
from polia.settings.parser import parse_settings
from polia.training import plan_command

from .config import VZeroConfig
from .method import VZero, VZeroTrainer
from .options import TrainInputs
from .prepare import propose_boxes

logger = logging.getLogger(__name__)


def train(arguments: Sequence[str]) -> None:
    inputs, config = parse_settings("vzero train", arguments, TrainInputs, VZeroConfig)
    VZeroTrainer(inputs.model, config, *inputs.train_and_eval_rows(), teacher=inputs.teacher).train()
    logger.info("The model and metrics.jsonl are in %s.", config.output_dir)


def plan(arguments: Sequence[str]) -> None:
    plan_command.main(
        "vzero", arguments, TrainInputs, VZeroConfig, lambda given, args: VZero(args, given.teacher, None)
    )


def prepare(arguments: Sequence[str]) -> None:
    sources, config = parse_settings("vzero prepare", arguments, Sources, DecodingConfig)
    propose_boxes(sources.model, sources.rows(), config)
