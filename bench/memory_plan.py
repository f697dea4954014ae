"""Prints the plan's peak beside the measured peak of live tensors, on a CPU: python -m bench.memory_plan [MODEL...]"""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch

from bench import shapes
from polia.planning.peaks import GB
from tests import tiny
from tests.planning.measuring import MODES, measured_and_planned

REDUCED = {
    "Qwen2.5-VL": shapes.Shape(shapes.QWEN2_5_3B, narrower=8, shallower=6),
    "Qwen3.5": shapes.Shape(shapes.QWEN3_5_4B, narrower=8, shallower=4),
}


def main(names):
    print("| Model | Weights | Checkpointing | Measured, GB | Plan, GB | Error |\n|---|---|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            model, settings = name, {"group_size": 4, "max_completion_length": 24, "max_pixels": 200_704}
            if shape := REDUCED.get(name):
                processor, model, name = shapes.make_processor(shape), Path(folder, "model"), shape.name
                for part in (shapes.make_model(shape, processor, torch.device("cpu")), processor):
                    part.save_pretrained(model)
                settings |= {"group_size": 8, "max_completion_length": 64, "instruction": ""}
            row = {"image": tiny.noise(448, 448), "question": "What is in the picture?"}
            for mode, own in MODES.items():
                for checkpointing in (False, True):
                    run, own = Path(folder, f"{mode}-{checkpointing}"), own | {"gradient_checkpointing": checkpointing}
                    with redirect_stdout(sys.stderr):
                        measured, phases = measured_and_planned(model, row, run, **settings, **own)
                    planned = max(phases.values())
                    cells = name, mode, "on" if checkpointing else "off", f"{measured / GB:.3f}", f"{planned / GB:.3f}"
                    print(f"| {' | '.join(cells)} | {planned / measured - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [*REDUCED, "HuggingFaceTB/SmolVLM-256M-Instruct"])
