"""The settings of the commands that have a saved model answer rows."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import PoliaError
from ..rollout.sampler import SamplerSettings
from ..settings.options import AnswerOptions, AskOptions, DecodingOptions, EvalOptions


@dataclass(kw_only=True)
class AnswerConfig(AnswerOptions, SamplerSettings):
    def check(self) -> None:
        super().check()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise PoliaError("this command runs as one process; start it without torchrun")


@dataclass
class DecodingConfig(DecodingOptions, AnswerConfig):
    def check(self) -> None:
        super().check()
        if Path(self.output_dir).is_file():
            raise PoliaError(f"output_dir {self.output_dir} is a file")


@dataclass(kw_only=True)
class EvalConfig(EvalOptions, DecodingConfig):
    pass


@dataclass(kw_only=True)
class AskConfig(AskOptions, AnswerConfig):
    pass
