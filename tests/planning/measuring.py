"""A job's peak of live tensors, measured on a CPU, beside the plan's."""

import gc

import torch

from polia import PoliaConfig, PoliaTrainer
from polia.planning.peaks import peaks
from polia.planning.shapes import Shape
from polia.training.fitting import Workload, job_for
from tests.kernels.memory import peak_bytes

MODES = {"full": {}, "lora": {"lora_rank": 16}, "4-bit": {"lora_rank": 16, "load_in_4bit": True}}


def place_reward(completions, rows):
    return list(range(len(completions)))


def _weight_bytes(*models):
    weights = {id(weight): weight for model in models for weight in model.parameters()}.values()
    return sum(x.nbytes + (x.quant_state.absmax.nbytes if hasattr(x, "quant_state") else 0) for x in weights)


def measured_and_planned(model, row, folder, **settings):
    """Over two steps, since the optimiser's state is made at the end of the first."""
    settings |= {"output_dir": str(folder), "max_steps": 2, "eval_share": 0, "save_strategy": "no", "use_cpu": True}
    config = PoliaConfig(**settings, rollout="transformers", report_snapshots=0, disable_tqdm=True)
    trainer = PoliaTrainer(model, config, [row] * 2 * config.gradient_accumulation_steps, rewards=[place_reward])
    trainer.sampler.stop_ids = frozenset()
    gc.collect()
    measured = _weight_bytes(trainer.model, trainer.method.reference) + peak_bytes(trainer.train, torch.device("cpu"))
    ((tokens, images),), max_pixels = trainer.rows.extents, trainer.encoder.settings.max_pixels
    work = Workload(Shape.of(trainer.model.config), "cpu", 0, tokens, images, max_pixels, 0, vllm=False)
    return measured, peaks(job_for(trainer.method, work)[0])
