"""The options that commands share, each class a section of `--help`. They import no torch, so that it is quick."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from . import Settings, option, switch

Share = Annotated[float, Field(gt=0, lt=1)]
Unbounded = Annotated[float, Field(allow_inf_nan=True)]  # a limit that infinity turns off
Aggregation = Literal["sequence_mean", "sequence_sum", "token_mean", "constant"]
# What a model's coordinates count: pixels of its resized input, thousandths or fractions of each side, or
# pixels of the original image.
BoxFrame = Literal["resized", "thousandths", "fractions", "pixels"]


@dataclass(kw_only=True)
class PromptOptions(Settings):
    """The prompt"""

    instruction: str | None = option(None, "Follows each question. By default the model's saved one, or the method's.")
    system_prompt: str | None = option(None, "For rows that bring none. By default the model's saved one, if any.")
    thinking: bool | None = option(None, "Switches a chat template's own thinking mode (Qwen3.5) on or off.")
    box_frame: BoxFrame | None = option(None, "What the model's coordinates count. Known families need none.")
    min_pixels: PositiveInt | None = option(None, "Smaller images are scaled up to this area (Qwen families).")
    max_pixels: PositiveInt | None = option(
        None, "Larger images are scaled down to this area. By default the model's saved one, or the method's."
    )


@dataclass(kw_only=True)
class SamplerOptions(PromptOptions):
    """Running the model"""

    max_prompt_length: PositiveInt = option(4096, "A row with a longer prompt, image tokens included, is a bad row.")
    max_completion_length: PositiveInt = option(512, "Sampling stops after this many tokens.")
    skip_bad_rows: bool = option(False, "Skip and count bad rows instead of stopping at the first.")
    rollout: Literal["auto", "vllm", "transformers"] = option("auto", "By default vLLM, if it and a GPU are present.")
    vllm_memory: Share | None = option(None, "The share of the GPU's memory that vLLM takes. By default what it needs.")
    load_in_4bit: bool = option(False, "Quantise the decoder's layers to 4 bits. Training then needs lora_rank.")
    draft_tokens: Annotated[int, Field(ge=0, lt=16)] | None = option(
        None, "Guessed tokens that each decode step verifies. By default as many as pay; 0 for none."
    )
    vision_cache_gb: Annotated[float, Field(ge=0)] = option(4.0, "Host memory for a frozen vision tower's outputs.")


@dataclass(kw_only=True)
class MemoryOptions(SamplerOptions):
    """Weights and memory"""

    freeze_vision: bool = option(False, "Do not train the vision tower, and cache its outputs.")
    lora_rank: PositiveInt | None = option(None, "Train LoRA adapters of this rank, and not the model's own weights.")
    lora_alpha: PositiveFloat | None = option(None, "Adapters are scaled by this over the rank. By default 2 x rank.")
    lora_targets: list[str] | None = option(None, "Layers with adapters, such as q_proj. By default all linear ones.")
    bf16_weights: bool = option(False, "Store weights in bf16. Trained ones get 8-bit AdamW with stochastic rounding.")
    gpu_memory: PositiveFloat | None = option(None, "GB of each GPU to plan for. By default what is free.")
    # Left unset, each of these five is chosen by the plan.
    shard: bool | None = switch("Spread weights and optimiser state over the processes (FSDP2). By default if needed.")
    gradient_checkpointing: bool | None = switch("Recompute activations in backward. By default if needed.")
    offload_optimizer: bool | None = switch("Keep the optimiser's state in host memory. By default if needed.")
    offload_aux_model: bool | None = switch(
        "The reference model or teacher waits in host memory. By default if needed."
    )
    micro_batch_tokens: PositiveInt | None = option(
        None, "Most tokens in one forward and backward. By default max_prompt_length + 12,288, or what fits."
    )
    bf16: bool | None = switch("Compute in bf16. By default, on a GPU.")
    optim: str | None = option(None, "As transformers names it. By default fused AdamW; with bf16_weights, 8-bit.")


@dataclass(kw_only=True)
class LoopOptions(MemoryOptions):
    """Training"""

    eval_share: Annotated[float, Field(ge=0, le=0.5)] = option(
        0.05, "With no evaluation data, hold out about this share of the images. Up to 256 of their rows are scored."
    )
    image_range: list[float] | None = option(
        None, "Train on the images in this part of the data, as in `0 0.7`. A run with `0.7 1` gets all the others."
    )
    augment: list[str] | None = option(None, "Vary the training images, with their boxes: any of colour, move, flip.")
    save_minutes: NonNegativeFloat = option(15.0, "Minutes between checkpoints, of which two are kept. 0 for none.")

    per_device_train_batch_size: PositiveInt = option(1, "Most prompts in a micro-batch.")
    per_device_eval_batch_size: PositiveInt | None = option(None, "Prompts evaluated at once: 16, or 256 with vLLM.")
    gradient_accumulation_steps: PositiveInt = option(1, "Batches of prompts per optimiser step.")
    dataloader_num_workers: NonNegativeInt = option(4, "Threads that load a batch's images ahead of its step.")
    num_train_epochs: PositiveFloat = option(1.0, "Passes over the training rows.")
    eval_strategy: str = option("steps", "When to evaluate: steps, epoch or no.")
    eval_steps: PositiveFloat | None = option(50, "Steps between evaluations.")
    eval_on_start: bool | None = switch("Evaluate before the first step. By default, wherever evaluation is on.")
    logging_steps: NonNegativeFloat = option(1, "Steps between lines of metrics.jsonl.")
    resume_from_checkpoint: str | None = option(None, "A checkpoint, or `latest`: the output folder's last, if any.")


@dataclass(kw_only=True)
class RolloutOptions(LoopOptions):
    """Rollouts and their loss"""

    group_size: Annotated[int, Field(gt=1)] = option(8, "Rollouts per prompt.")
    temperature: PositiveFloat = option(1.0, "For sampling and for the loss alike.")
    updates_per_batch: PositiveInt = option(1, "Sample the prompts of this many optimiser steps at once.")
    max_staleness: NonNegativeInt = option(
        0, "Train on the first groups to finish, and carry the others for up to this many steps. 0 is on-policy."
    )
    mask_truncated: bool = option(False, "Leave completions that hit the length limit out of rewards and loss.")
    aggregation: Aggregation = option("sequence_mean", "How token losses are averaged.")
    clip_low: Unbounded = option(0.2, "The probability ratio is clipped below at 1 - clip_low.")
    clip_high: Unbounded = option(0.2, "The probability ratio is clipped above at 1 + clip_high.")
    gradient_tolerance: Share | None = option(None, "A sparse backward in the loss, with about this relative error.")
    correct_mismatch: bool = option(
        True, "Weigh vLLM's and carried tokens by the trainer's probability over the sampler's."
    )
    importance_cap: Unbounded = option(2.0, "That weight is cut off here.")
    max_sampler_gap: Annotated[Unbounded, Field(gt=0)] = option(
        0.25, "A larger mean gap between the sampler's and the trainer's log-probs ends the run."
    )
    log_completions: bool = option(False, "Send a sampled group to TensorBoard or W&B with each log line.")
    report_snapshots: Annotated[int, Field(ge=0, le=200)] = option(  # they all go into one page
        8, "Keep two sampled groups for the report at this many steps. 0 keeps none."
    )

    learning_rate: float = option(2e-6, "The initial learning rate.")
    gradient_accumulation_steps: PositiveInt = option(2, "Batches of prompts per optimiser step.")


@dataclass(kw_only=True)
class AnswerOptions(SamplerOptions):
    """Decoding"""

    max_completion_length: PositiveInt = option(2048, "Decoding stops after this many tokens.")
    batch_size: PositiveInt | None = option(None, "Rows that are decoded at once: 16, or 256 with vLLM.")
    vllm_memory: Share | None = option(0.8, "The share of the GPU's memory that vLLM takes.")


@dataclass(kw_only=True)
class AskOptions(AnswerOptions):
    """Decoding"""

    rollout: Literal["auto", "vllm", "transformers"] = option("transformers", "vLLM pays only for many images.")


@dataclass
class DecodingOptions(AnswerOptions):
    """Decoding"""

    output_dir: str = field(metadata={"help": "The folder for the results."})
    _: KW_ONLY
    max_completion_length: PositiveInt = option(256, "Decoding stops after this many tokens.")


@dataclass(kw_only=True)
class EvalOptions(DecodingOptions):
    """Decoding"""

    max_completion_length: PositiveInt = option(2048, "Decoding stops after this many tokens.")
    prompt: Literal["polia", "vzero"] | None = option(None, "Whose prompt to use. By default the model's own method's.")
    limit: PositiveInt | None = option(None, "Take a fixed random sample of this many rows from each set.")


@dataclass(kw_only=True)
class PlanOptions(Settings):
    """The machine"""

    gpu_memory: PositiveFloat = option(80.0, "GB of each GPU.")
    processes: PositiveInt = option(1, "The number of GPUs.")
