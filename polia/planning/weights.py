"""Bytes that do not depend on the batch: weights, gradients and optimiser state."""

from .job import Job
from .shapes import Part, Shape

_QUANTIZED_BYTES = {4: 0.5 + 4 / 64, 8: 1.0}  # NF4 has an fp32 scale for each 64 weights
LINEAR_PARTS: tuple[Part, ...] = ("decoder", "tower", "linear", "lm_head")


def stored_bytes(job: Job, part: Part) -> float:
    """Of one weight of the policy."""
    if job.bits and part == "decoder":
        return _QUANTIZED_BYTES[job.bits]
    is_narrowed = job.bf16_weights or job.bits or (job.lora_rank and part in LINEAR_PARTS)
    return job.compute_bytes if is_narrowed else 4


def _is_frozen(job: Job, part: Part) -> bool:
    return job.freeze_vision and part.startswith("tower")


def adapter_weights(job: Job) -> int:
    widths = job.policy.lora_widths
    return (job.lora_rank or 0) * sum(width for part, width in widths.items() if not _is_frozen(job, part))


def trained_weights(job: Job) -> int:
    own = (size for part, size in job.policy.sizes.items() if not _is_frozen(job, part))
    return adapter_weights(job) if job.lora_rank else sum(own)


def gradient_bytes(job: Job) -> int:
    """Of one trained weight."""
    return 2 if job.bf16_weights and not job.lora_rank else 4


def policy_bytes(job: Job) -> float:
    return sum(size * stored_bytes(job, part) for part, size in job.policy.sizes.items()) + 4 * adapter_weights(job)


def cast_bytes(job: Job, *parts: Part) -> float:
    """Of the copies that autocast makes of these parts' weights."""
    wider = (part for part in parts if stored_bytes(job, part) > job.compute_bytes)
    return job.compute_bytes * sum(job.policy.sizes[part] for part in wider)


def lm_head_part(shape: Shape) -> Part:
    return "lm_head" if shape.sizes["lm_head"] else "embedding"


def aux_bytes(job: Job) -> float:
    aux = job.aux
    if aux is None or aux.shape is None:
        return 0

    def each(part: Part) -> float:
        if aux.bits and part == "decoder":
            return _QUANTIZED_BYTES.get(aux.bits, aux.bits / 8)
        if aux.is_ema:
            return 4
        return stored_bytes(job, part) if aux.is_copy and part not in LINEAR_PARTS else job.compute_bytes

    return sum(size * each(part) for part, size in aux.shape.sizes.items())
