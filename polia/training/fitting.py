"""Plans a run's memory before its weights load, and sets what the user left unset so that it fits."""

import copy
import logging
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import PreTrainedConfig

from ..errors import PoliaError
from ..models.quantization import bits_of
from ..planning import search
from ..planning.job import Job
from ..planning.peaks import GB, engine, host_bytes, peaks
from ..planning.shapes import Shape, UnplannableError
from ..rollout.sampler import Sampler, default_batch_size
from .method import Method

logger = logging.getLogger(__name__)

# Of state for each trained weight. Any other optimiser counts as AdamW.
_OPTIMIZER_BYTES = {"sgd": 0, "adafactor": 0, "adamw_torch_8bit": 2 + 8 / 256, "adamw_torch_4bit": 1 + 8 / 256}
_OPTIMIZER_BYTES |= dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit"), 2 + 8 / 256)
_SWITCHES = ("gradient_checkpointing", "shard", "offload_optimizer", "offload_aux_model")
# These change the result, so they are only ever suggested. Each changes more than all before it.
_SUGGESTIONS = {"bf16_weights": True, "teacher_bits": 4, "lora_rank": 16, "load_in_4bit": True}


@dataclass(frozen=True)
class Workload:
    """What a plan needs beside the settings."""

    policy: Shape
    device: str
    capacity: float  # bytes
    prompt_tokens: int
    images: int
    max_pixels: int | None
    evaluated_rows: int
    vllm: bool
    own_optimizer: bool = False


def job_for(method: Method, work: Workload) -> tuple[Job, set[str]]:
    """With the settings as they are, and the fields that may be chosen."""
    args, bits = method.args, method.args.bits or bits_of(work.policy.config)
    prompts, aux = args.per_device_train_batch_size * args.gradient_accumulation_steps, method.plan_aux(work.policy)
    vllm = work.vllm and not bits
    job = Job(
        work.policy,
        aux,
        work.device,
        args.world_size,
        args.compute_dtype.itemsize,
        prompts=prompts,
        prompts_per_batch=args.per_device_train_batch_size,
        sampled_prompts=prompts * args.steps_in_flight * method.on_policy,
        evaluated_prompts=min(work.evaluated_rows, args.per_device_eval_batch_size or default_batch_size(vllm=False)),
        group_size=getattr(args, "group_size", 1),
        prompt_tokens=work.prompt_tokens,
        completion_tokens=args.max_completion_length,
        images=work.images,
        max_pixels=work.max_pixels,
        lora_rank=args.lora_rank,
        freeze_vision=args.freeze_vision,
        bf16_weights=args.bf16_weights,
        bits=bits if args.lora_rank else None,
        optimizer_bytes=_OPTIMIZER_BYTES.get(args.optimizer_name, 8),
        micro_batch_tokens=args.token_budget,
        gradient_checkpointing=args.checkpointing_options is not None,
        shard=bool(args.shard),
        offload_optimizer=bool(args.offload_optimizer),
        offload_aux_model=bool(args.offload_aux_model),
        vllm=vllm,
        vllm_bytes=args.vllm_memory and args.vllm_memory * work.capacity,
    )
    is_possible = {
        "shard": args.world_size > 1 and not (bits or work.own_optimizer),
        "offload_optimizer": not work.own_optimizer,
        "offload_aux_model": aux is not None and aux.can_wait,
    }
    free = {
        name for name, can in is_possible.items() if can and getattr(args, name) is None and not args.obstacles[name]
    }
    is_open = {
        "gradient_checkpointing": args.may_checkpoint,
        "micro_batch_tokens": args.micro_batch_tokens is None,
        "vllm": vllm and args.rollout == "auto" and not args.changed("vllm_memory", *args.vllm_options),
        "vllm_cache_share": vllm and args.vllm_memory is None,
        "vllm_sleeps": vllm,
    }
    return job, free | {name for name, chosen in is_open.items() if chosen}


def plan(method: Method, work: Workload) -> Job:
    return search.choose(*job_for(method, work), work.capacity)


def _suggestion(method: Method, work: Workload) -> str | None:
    offered = [name for name in reversed(_SUGGESTIONS) if not getattr(method.args, name, True)]
    for chosen in product((False, True), repeat=len(offered)):
        changes = {name: _SUGGESTIONS[name] for name, is_chosen in zip(offered, chosen, strict=True) if is_chosen}
        changed = copy.copy(method)
        changed.args = copy.copy(method.args)
        vars(changed.args).update(changes)
        try:
            changed.args.check()
            job = plan(changed, work)
        except PoliaError:
            continue
        if search.fits(job, work.capacity):
            flags = (f"--{name}" if value is True else f"--{name} {value}" for name, value in changes.items())
            return f"It fits with {' '.join(flags)}, in {search.needed_bytes(job) / GB:.1f} GB."
    return None


def describe(job: Job, method: Method, work: Workload) -> str:
    phases = {method.aux_phase if phase == "aux" else phase: size for phase, size in peaks(job).items()}
    lines = [f"Peak memory on each GPU, computed for prompts of {job.prompt_tokens:,} tokens:"]
    lines += [f"  {phase:<12}{(size + search.RUNTIME_BYTES) / GB:>6.1f} GB" for phase, size in phases.items()]
    flags = [f"--micro_batch_tokens {job.micro_batch_tokens}", *(f"--{x}" for x in _SWITCHES if getattr(job, x))]
    lines.append(f"Settings: {' '.join(flags)} --rollout {'vllm' if job.vllm else 'transformers'}")
    if job.vllm:
        total, _, sequences = engine(job)
        state = "sleeps during the update" if job.vllm_sleeps else "stays awake"
        lines.append(f"vLLM takes {total / GB:.1f} GB for {sequences} sequences at once, and {state}.")
    if waiting := host_bytes(job):
        lines.append(f"{waiting / GB:.1f} GB wait in host memory, which pinning can double.")
    needed, capacity = search.needed_bytes(job) / GB, work.capacity / GB
    if search.fits(job, work.capacity):
        return "\n".join([*lines, f"It fits in {capacity:.1f} GB, with {1 - needed / capacity:.0%} to spare."])
    cure = _suggestion(method, work) or "Use more GPUs, or lower max_pixels or the lengths."
    return "\n".join([*lines, f"It does not fit in {capacity:.1f} GB with a tenth to spare. {cure}"])


def _capacity(args: Any) -> float:
    """The least over the ranks, so that all choose alike. It includes what this process holds already."""
    own = torch.cuda.mem_get_info(args.device)[0] + torch.cuda.memory_reserved(args.device) + search.RUNTIME_BYTES
    return min(gather_object([args.gpu_memory * GB if args.gpu_memory else own]))


def fit_to_gpu(
    method: Method, config: PreTrainedConfig, sampler: Sampler, extents: set[tuple[int, int]], **workload: Any
) -> Job | None:
    """`extents` are the prompts' numbers of tokens and of images. Every rank must call this."""
    args, (tokens, images) = method.args, map(max, zip(*extents, strict=True))
    capacity, max_pixels = _capacity(args), method.encoder.settings.max_pixels
    try:
        shape = Shape.of(config, args.lora_targets)
        work = Workload(shape, "cuda", capacity, tokens, images, max_pixels, vllm=sampler.uses_vllm, **workload)
        job = plan(method, work)
    except UnplannableError as error:
        args.refuse_changed(f"here, since {error}", "gpu_memory")
        logger.warning("The settings stay as they are, since %s.", error)
        return None
    logger.log(logging.INFO if search.fits(job, work.capacity) else logging.WARNING, "%s", describe(job, method, work))
    if job.gradient_checkpointing:
        args.turn_checkpointing_on()
    vars(args).update({name: getattr(job, name) for name in (*_SWITCHES, "micro_batch_tokens")})
    sampler.follow(engine(job) if job.vllm else None, sleeps=job.vllm_sleeps)
    return job
