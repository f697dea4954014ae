"""The `vzero` command."""

from collections.abc import Sequence

from polia.cli import dispatch

_COMMANDS = {
    "train": (".commands", "train", "distil a teacher into a model with V-Zero"),
    "plan": (".commands", "plan", "compute a training command's GPU memory, and settings that fit"),
    "prepare": (".commands", "prepare", "have a grounding model propose each row's evidence box"),
    "demo": (".demo", "main", "train a small model on generated scenes, with no GPU and no download"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch("vzero", _COMMANDS, arguments)
