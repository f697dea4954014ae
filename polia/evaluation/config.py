"""The settings of `polia eval`."""

from dataclasses import dataclass
from typing import Literal, get_args

from ..errors import PoliaError
from ..training.config import option
from .decoding import DecodingConfig

Method = Literal["polia", "vzero"]


@dataclass
class EvalConfig(DecodingConfig):
    max_completion_length: int = option(2048, "Decoding stops after this many tokens.")
    prompt: str | None = option(None, "Whose prompt to use. By default the method's that trained the model.", Method)
    thinking: bool | None = option(None, "Switches a chat template's own thinking mode (Qwen3.5) on or off.")
    min_pixels: int | None = option(None, "Smaller images are scaled up to this area (Qwen families).")
    limit: int | None = option(None, "Take a fixed random sample of this many rows from each set.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_above(0, "limit", "min_pixels")
        if self.prompt not in (None, *get_args(Method)):
            raise PoliaError(f"prompt must be one of {', '.join(get_args(Method))}, not {self.prompt!r}")
