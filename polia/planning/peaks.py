"""The most memory that tensors take on one device, in each phase of a step, if every length is at its limit."""

from typing import NamedTuple

from polia_kernels.head import DEFAULT_WORKSPACE_BYTES

from ..errors import PoliaError
from . import weights
from .activations import Forward
from .job import AuxJob, Job
from .shapes import Shape

GB = 1 << 30  # as cards are sold
OFFLOADED_PART = 1 << 27  # weights whose optimiser state is on the device at once
PREFILL_TOKENS = 16_384  # at once, at most
VLLM_BATCH_TOKENS = 8192
_VLLM_GRAPHS = GB // 2
_VLLM_LEAST_SEQUENCES = 64  # for evaluation
_FULL_WORKSPACE_TOKENS = 16_384
_VERIFIED_TOKENS = 256  # in one decode step with drafts
_NO_AUX = AuxJob()


def workspace_bytes(device: str, micro_batch_tokens: int) -> int:
    """Of the fused losses. On a GPU it shrinks with the micro-batch."""
    share = min(1.0, micro_batch_tokens / _FULL_WORKSPACE_TOKENS) if device == "cuda" else 1.0
    return int(share * DEFAULT_WORKSPACE_BYTES[device])


def _residual(job: Job) -> int:
    return int(weights.stored_bytes(job, "embedding"))


def _micro_batch(job: Job, shape: Shape, residual: int, aux: AuxJob = _NO_AUX) -> tuple[Forward, int]:
    """The largest, and its completions. Shorter groups may fill the budget that the longest would leave unused."""
    prompt, completion, budget = job.prompt_tokens, job.completion_tokens, job.micro_batch_tokens
    members = min(job.group_size, max(1, (budget - prompt) // completion))
    group = prompt + members * completion
    groups = min(job.prompts_per_batch, max(1.0, budget / group)) if members == job.group_size else 1
    views, patches = aux.views, shape.patches(job.max_pixels, job.images + aux.extra_images, prompt)
    tokens = prompt + views * members * completion
    keys = prompt + views * members * (prompt + completion)
    if not shape.packs:
        tokens, patches = keys - prompt, views * members * patches
    tokens, keys, patches = (round(groups * size) for size in (tokens, keys, patches))
    return Forward(shape, tokens, keys, patches, job.compute_bytes, residual, job.device == "cuda"), round(
        groups * members
    )


def _logits(job: Job, shape: Shape, rollouts: int, bytes_per_logit: int) -> float:
    needed = rollouts * job.completion_tokens * (bytes_per_logit * shape.vocab + 16 * shape.hidden)
    return min(needed, workspace_bytes(job.device, job.micro_batch_tokens))


def _gathered(job: Job, shape: Shape, bytes_per_weight: int) -> float:
    """With shard: all but the decoder's layers, in FSDP2's buffer and again in their own shapes, and two layers."""
    outer = shape.sizes.total() - shape.sizes["decoder"]
    return job.shard * bytes_per_weight * (2 * outer + 3 * shape.largest_block)


def _dequantized(job: Job, shape: Shape, bits: int | None) -> float:
    return job.compute_bytes * shape.largest_linear * bool(bits)


def _update(job: Job) -> float:
    shape, compute, trains_all = job.policy, job.compute_bytes, not job.lora_rank
    forward, rollouts = _micro_batch(job, shape, _residual(job))
    options = {"trains_all": trains_all, "checkpointing": job.gradient_checkpointing}
    kept, in_backward = forward.with_gradient(tower=not job.freeze_vision, **options)
    if not job.gradient_checkpointing and not job.shard:
        kept += weights.cast_bytes(job, "decoder", "linear", *() if job.freeze_vision else ("tower",))
    lm_head = shape.vocab * shape.hidden
    loss = (
        _logits(job, shape, rollouts, 4 if compute == 4 else 6) + 2 * forward.residual * forward.tokens * shape.hidden
    )
    loss += weights.cast_bytes(job, weights.lm_head_part(shape)) * (not job.shard)
    loss += trains_all * lm_head * (6 if job.bf16_weights else 4)  # its gradient is summed in fp32
    each = weights.gradient_bytes(job)
    gradients = each * weights.trained_weights(job) / (job.processes if job.shard else 1)
    # Gradients are there during a forward only from the second micro-batch on.
    earlier = gradients * (job.prompts * job.group_size > rollouts)
    is_tied = weights.lm_head_part(shape) == "embedding"
    waiting = trains_all * each * lm_head * (is_tied or not earlier)  # the lm_head's gradient
    in_backward += waiting + _dequantized(job, shape, job.bits)
    at_end = gradients + trains_all * each * lm_head * (is_tied + bool(earlier))
    if job.shard and trains_all:  # the outer weights' gradients, and their fp32 copy that is reduced
        at_end += (compute + 4) * (shape.sizes.total() - shape.sizes["decoder"])
    peak = max(earlier + kept + max(loss, in_backward), earlier + forward.without_gradient(), at_end)
    return peak + _gathered(job, shape, compute)


def _aux_pass(job: Job) -> float:
    assert job.aux is not None
    shape, is_own = job.aux.shape or job.policy, job.aux.shape is None or job.aux.is_copy
    forward, rollouts = _micro_batch(job, shape, _residual(job) if is_own else job.compute_bytes, job.aux)
    scoring = _logits(job, shape, job.aux.views * rollouts, 4) + 2 * forward.residual * forward.tokens * shape.hidden
    scoring += weights.cast_bytes(job, "embedding") * (is_own and weights.lm_head_part(shape) == "embedding")
    passing = forward.without_gradient() + _dequantized(job, shape, job.aux.bits)
    return max(passing, scoring) + _gathered(job, shape, job.compute_bytes) * (not job.aux.bits)


def _kv_cache(job: Job, prompts: int, rollouts: int) -> float:
    blocks = job.policy.blocks.items()
    per_token = sum(2 * job.compute_bytes * block.keys * count for block, count in blocks if not block.state)
    tokens = prompts * job.prompt_tokens + rollouts * job.completion_tokens
    return per_token * tokens + 4 * (prompts + rollouts) * sum(block.state * count for block, count in blocks)


def _prefill(job: Job, tokens: int, residual: int) -> float:
    patches = round(job.policy.patches(job.max_pixels, job.images, job.prompt_tokens) * tokens / job.prompt_tokens)
    forward = Forward(job.policy, tokens, tokens, patches, job.compute_bytes, residual, job.device == "cuda")
    return forward.without_gradient()


def _decoding(job: Job, prompts: int, group_size: int) -> float:
    """With our own decoder."""
    shape, rollouts = job.policy, prompts * group_size
    if job.shard:
        copies: float = job.compute_bytes * shape.sizes.total()
    elif job.device == "cpu" and job.compute_bytes == 4:  # prepacked
        parts = [
            "linear",
            weights.lm_head_part(shape),
            *["decoder"] * (not job.bits),
            *["tower"] * (not job.freeze_vision),
        ]
        copies = 4 * sum(size for part, size in shape.sizes.items() if part in parts)
    else:
        copies = weights.cast_bytes(job, "decoder", weights.lm_head_part(shape))
    at_once = min(prompts * job.prompt_tokens, max(job.prompt_tokens, min(PREFILL_TOKENS, job.micro_batch_tokens)))
    prefill = _kv_cache(job, prompts, 0) + _prefill(job, at_once, _residual(job))
    logits = 2 * 4 * shape.vocab * max(rollouts, _VERIFIED_TOKENS * (job.device == "cuda"))
    return copies + _dequantized(job, shape, job.bits) + max(prefill, _kv_cache(job, prompts, rollouts) + logits)


class Engine(NamedTuple):
    """What vLLM is given."""

    total_bytes: float
    kv_cache_bytes: int
    max_num_seqs: int


def engine(job: Job) -> Engine:
    shape, rollouts = job.policy, max(job.sampled_prompts * job.group_size, _VLLM_LEAST_SEQUENCES)
    sequences = max(job.group_size, round(rollouts * job.vllm_cache_share))
    # vLLM keeps a second recurrent state for each sequence, and does not start without room for the longest one.
    needed = _kv_cache(job, -(-sequences // job.group_size), sequences)
    kv_cache = max(needed * (2 if any(block.state for block in shape.blocks) else 1.1), 2 * _kv_cache(job, 1, 1))
    own: float = job.compute_bytes * (shape.sizes.total() - shape.sizes["lm_head"] + shape.vocab * shape.hidden)
    if job.vllm_bytes and job.vllm_bytes < own:
        raise PoliaError(
            f"vllm_memory gives {job.vllm_bytes / GB:.1f} GB, and vLLM's weights alone take {own / GB:.1f}"
        )
    own += 4 * shape.vocab * (shape.hidden + 4 * sequences)  # the lm_head runs in fp32
    own += _VLLM_GRAPHS + _prefill(job, max(VLLM_BATCH_TOKENS, job.prompt_tokens), job.compute_bytes)
    return Engine(job.vllm_bytes or own + kv_cache, int(kv_cache), sequences)


def host_bytes(job: Job) -> float:
    state = job.optimizer_bytes * weights.trained_weights(job)
    return job.offload_optimizer * state + job.offload_aux_model * weights.aux_bytes(job)


def peaks(job: Job) -> dict[str, float]:
    """By phase. "aux" is the reference model's or the teacher's."""
    ranks, trained = job.processes if job.shard else 1, weights.trained_weights(job)
    aux = weights.aux_bytes(job) / (1 if job.aux and job.aux.bits else ranks)
    resident = (weights.policy_bytes(job) + job.optimizer_bytes * trained * (not job.offload_optimizer)) / ranks
    resident += aux * (not job.offload_aux_model)
    if job.aux and job.aux.shape and job.aux.lends_lm_head and (job.shard or job.offload_aux_model):
        resident += job.compute_bytes * job.aux.shape.vocab * job.aux.shape.hidden
    awake = engine(job).total_bytes if job.vllm and not job.vllm_sleeps else 0
    extra = {}
    for phase, prompts, size in (
        ("rollout", job.sampled_prompts, job.group_size),
        ("evaluation", job.evaluated_prompts, 1),
    ):
        if prompts:
            extra[phase] = engine(job).total_bytes if job.vllm else _decoding(job, prompts, size)
    if job.aux:
        extra["aux"] = awake + aux * job.offload_aux_model + _aux_pass(job)
    extra["update"] = awake + _update(job)
    on_device = min(trained, max(OFFLOADED_PART, job.policy.vocab * job.policy.hidden)) * job.offload_optimizer
    extra["optimizer"] = awake + weights.gradient_bytes(job) * trained / ranks + job.optimizer_bytes * on_device
    if job.bf16_weights and not job.lora_rank:  # torchao's temporaries for the largest weight, as measured on an H100
        extra["optimizer"] += 10 * job.policy.vocab * job.policy.hidden
    return {phase: resident + own for phase, own in extra.items()}
