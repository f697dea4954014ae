"""The `vzero` command."""

from collections.abc import Sequence

from polia.cli import Command, dispatch
from polia.data.options import Sources
from polia.demo.options import demo_options
from polia.settings.options import DecodingOptions, PlanOptions

from .options import TrainInputs, VZeroOptions

_COMMANDS = {
    "train": Command(".commands:train", "distil a teacher into a model with V-Zero", (TrainInputs, VZeroOptions)),
    "plan": Command(
        ".commands:plan",
        "compute a training command's GPU memory, and settings that fit",
        (TrainInputs, VZeroOptions, PlanOptions),
    ),
    "prepare": Command(
        ".commands:prepare", "have a grounding model propose each row's evidence box", (Sources, DecodingOptions)
    ),
    "demo": Command(".cli:demo", "train a small model on generated scenes, with no GPU and no download"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch("vzero", _COMMANDS, arguments)


def demo(arguments: Sequence[str]) -> None:
    options = demo_options("vzero", arguments)
    from .demo import run

    run(options)
