"""The settings of the commands that have a saved model answer rows."""

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from ..errors import PoliaError
from ..rollout.sampler import SamplerSettings, Share
from ..settings import option


@dataclass
class DecodingConfig(SamplerSettings):
    output_dir: str
    _: KW_ONLY
    max_completion_length: PositiveInt = option(256, "Decoding stops after this many tokens.")
    batch_size: PositiveInt | None = option(None, "Rows that are decoded at once: 16, or 256 with vLLM.")
    vllm_memory: Share | None = option(0.8, "The share of the GPU's memory that vLLM takes.")

    def check(self) -> None:
        super().check()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise PoliaError("this command runs as one process; start it without torchrun")
        if Path(self.output_dir).is_file():
            raise PoliaError(f"output_dir {self.output_dir} is a file")


@dataclass(kw_only=True)
class EvalConfig(DecodingConfig):
    max_completion_length: PositiveInt = option(2048, "Decoding stops after this many tokens.")
    prompt: Literal["polia", "vzero"] | None = option(None, "Whose prompt to use. By default the model's own method's.")
    limit: PositiveInt | None = option(None, "Take a fixed random sample of this many rows from each set.")
