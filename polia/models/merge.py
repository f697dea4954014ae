"""`polia merge`: writes a whole model from a LoRA adapter and its base."""

import argparse
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import PoliaError
from ..files import read_text, staged, write_whole
from ..run_folder import MODEL_MARKERS, refuse_used_folder

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="polia merge", description="Merges a LoRA adapter into its base model.")
    parser.add_argument("--model", required=True, help="the adapter: a run's folder, a checkpoint or a hub id")
    parser.add_argument("--output_dir", required=True, type=Path)
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="by default float32, since half precision rounds a small update away",
    )
    options = parser.parse_args(arguments)
    import torch  # late, as are these, so that `--help` is quick

    from .loading import base_model_of, config_and_processor, load_model
    from .source import Source
    from .storage import gather_weights, write_weights

    if base_model_of(options.model) is None:
        raise PoliaError(f"{options.model} is not an adapter: it has no adapter_config.json")
    refuse_used_folder(options.output_dir)
    processor, model = (
        config_and_processor(options.model)[1],
        load_model(options.model, dequantize=True).to(getattr(torch, options.dtype)),
    )
    with staged(options.output_dir, MODEL_MARKERS) as draft:
        write_weights(model, gather_weights(model, keep=True), draft, Source.of(options.model))
        processor.save_pretrained(draft)
        for name in ("README.md", "serving_template.jinja"):  # the card's prompts hold for the merged model too
            if (own := Path(options.model, name)).is_file() and not (options.output_dir / name).exists():
                write_whole(draft / name, re.sub("It is a LoRA adapter.*\n", "", read_text(own)))
    logger.info("The merged model is in %s.", options.output_dir)
