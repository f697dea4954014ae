"""Runs a recipe on a GPU that is capped to its card, with every length at its limit, and prints the peaks.

    python -m bench.memory_recipes recipes/3b-lora-12gb.yaml [more options of the training command]

The weights are random, and the card's size is read from the recipe's name.
"""

import json
import re
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText

from bench import shapes
from bench.conftest import DEVICE
from bench.steps import StepClock, distinct_rewards, train
from polia import PoliaConfig, PoliaTrainer
from polia.method.options import TrainInputs
from polia.models.quantization import hollow_model, loading_options
from polia.planning.peaks import GB, peaks
from polia.planning.search import RUNTIME_BYTES
from polia.settings.parser import parse_settings
from vzero import VZeroConfig, VZeroTrainer, commands

STEPS = 2  # the optimiser's state is there from the second on


def random_model(shape, processor, bits):
    if not bits:
        return shapes.make_model(shape, processor, DEVICE, torch.bfloat16)
    # A few layers stand for all, so that the whole model is never there in bf16.
    config = shapes.make_config(shape, processor)
    few = shapes.make_config(shape, processor)
    few.text_config.update({"num_hidden_layers": 4, "layer_types": config.text_config.layer_types[:4]})
    with DEVICE:
        small = AutoModelForImageTextToText.from_config(few, dtype=torch.bfloat16)
    own = small.state_dict()

    def weight(name):
        drawn = own[re.sub(r"(?<=language_model\.layers\.)\d+", lambda layer: str(int(layer[0]) % 4), name)]
        return drawn if drawn.dim() == 2 else drawn.clone()

    weights = {name: weight(name) for name in hollow_model(config).state_dict()}
    return type(small).from_pretrained(None, config=config, state_dict=weights, **loading_options(config, bits, DEVICE))


def make_trainer(recipe, flags, smaller=(1, 1)):
    distils = "teacher:" in Path(recipe).read_text()
    classes = (commands.TrainInputs, VZeroConfig) if distils else (TrainInputs, PoliaConfig)
    flags = f"--recipe {recipe} --data - --max_steps {STEPS} --save_strategy no --report_snapshots 0 {flags}"
    inputs, config = parse_settings("", [*flags.split(), "--instruction", "", "--disable_tqdm", "true"], *classes)
    shape = shapes.Shape(inputs.model, *smaller)
    processor, image_tokens = shapes.make_processor(shape), int((config.max_pixels**0.5) / (2 * shape.patch)) ** 2
    # V-Zero's limit counts the crop too, which is as large as the image here.
    length = config.max_prompt_length - distils * (image_tokens + 140)
    row = shapes.make_row(shape, processor, length, image_tokens, image_tokens)
    rows = [{"question": row.question, "image": row.images[0], "boxes": row.boxes}] * 16
    model = random_model(shape, processor, config.bits)
    if not distils:
        return PoliaTrainer(model, config, rows, rows, rewards=[distinct_rewards], processing_class=processor)
    teacher = random_model(replace(shape, model=inputs.teacher), processor, config.teacher_bits)
    return VZeroTrainer(model, config, rows, teacher=teacher, processing_class=processor, teacher_processor=processor)


def watch_phases(trainer):
    """By phase, the most that tensors have taken."""
    measured, timing = defaultdict(float), trainer.meter.timing

    @contextmanager
    def watched(phase):
        if phase == "optimizer":  # which lies within the update
            measured["update"] = max(measured["update"], torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        with timing(phase):
            yield
        measured[phase] = max(measured[phase], torch.cuda.max_memory_allocated())
        measured["reserved"] = max(measured["reserved"], torch.cuda.max_memory_reserved())

    trainer.meter.timing = watched
    return measured


def main(recipe, *flags):
    card = int(re.search(r"(\d+)gb", recipe)[1])
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        trainer = make_trainer(recipe, f"--output_dir {folder}/run --gpu_memory {card} {' '.join(flags)}")
        trainer.sampler.stop_ids, measured = frozenset(), watch_phases(trainer)
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(DEVICE).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (card * GB - RUNTIME_BYTES) / total))
        clock = train(trainer, StepClock(STEPS), ())
        trainer.remove_callback(clock)
        if trainer.eval_dataset:
            with trainer.meter.timing("evaluation"):
                trainer.evaluate()
    planned = {trainer.method.aux_phase if name == "aux" else name: x for name, x in peaks(trainer.job).items()}
    chosen = "micro_batch_tokens", "gradient_checkpointing", "offload_optimizer", "offload_aux_model"
    result = {
        "recipe": Path(recipe).stem,
        "gpu": torch.cuda.get_device_name(),
        "chosen": {name: getattr(trainer.job, name) for name in chosen},
        "GB of tensors, measured and planned": {x: [round(y[x] / GB, 2) for y in (measured, planned)] for x in planned},
        "GB reserved": round(measured["reserved"] / GB, 2),
        "seconds": [{name: round(value, 2) for name, value in step.items()} for step in clock.seconds],
        "seconds in the optimiser": [round(log["seconds/optimizer"], 2) for log in clock.logs],
        "sampler_gap": clock.logs[-1]["sampler_gap"],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
