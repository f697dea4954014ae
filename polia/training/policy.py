"""Readies the model that is to be trained, and the models beside it."""

import logging
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel, set_seed
from transformers.trainer_utils import align_special_tokens

from ..errors import PoliaError
from ..models import adapters, loading, quantization, sharding
from ..models.families import can_pack
from ..models.prompts import PromptEncoder
from ..planning.shapes import Shape
from ..replay.vision_cache import attach_vision_cache
from .config import TrainingConfig
from .method import Method

logger = logging.getLogger(__name__)


def check_models(model: str | Path | PreTrainedModel, config: PreTrainedConfig, method: Method) -> None:
    """Before any rows or weights are loaded."""
    args, is_adapter = method.args, isinstance(model, str | Path) and loading.base_model_of(model)
    if args.lora_rank and is_adapter:
        raise PoliaError(f"{model} is an adapter; to train a new one on top of it, run `polia merge` first")
    quantization.check_trainable(config)
    if quantization.bits_of(config) and (args.shard or not (args.lora_rank or is_adapter)):
        raise PoliaError(f"{config.name_or_path} is quantised, so it needs lora_rank, and cannot have shard")
    if args.offload_aux_model and not ((aux := method.plan_aux(Shape.of(config))) and aux.can_wait):
        raise PoliaError("offload_aux_model needs a reference model or teacher of its own: no EMA, and not of 8 bits")
    if args.rounds_stochastically and find_spec("torchao") is None:
        raise PoliaError('bf16_weights needs torchao: pip install -e ".[lowbit]"')


def make_policy(
    model: str | Path | PreTrainedModel, config: PreTrainedConfig, args: TrainingConfig, encoder: PromptEncoder
) -> PreTrainedModel:
    is_quantized = args.load_in_4bit or (args.lora_rank and quantization.bits_of(config))
    # Otherwise fp32: at these learning rates most updates are smaller than a bf16 weight can record.
    dtype = args.compute_dtype if args.bf16_weights or is_quantized else torch.float32
    policy = loading.load_model(model, dtype, args.bits, args.device, dequantize=True)
    if not can_pack(policy.config):
        logger.warning("%s gets plain replay: its image and prompt run once per rollout.", policy.config.model_type)
    loading.prepare_for_training(policy, dtype, freeze_vision=args.freeze_vision)
    attach_vision_cache(policy, args.vision_cache_gb * args.freeze_vision)
    note_prompt(policy, args, encoder)
    if args.lora_rank:
        if not policy.config.name_or_path:
            logger.warning("The model comes from no folder, so its adapters will not load until it is saved too.")
        set_seed(args.seed)  # every rank must draw the same adapters
        alpha = args.lora_alpha or 2 * args.lora_rank
        adapters.add_adapters(policy, args.lora_rank, alpha, args.lora_targets, freeze_vision=args.freeze_vision)
        loading.narrow_frozen_layers(policy, args.compute_dtype)
    return policy


def note_prompt(policy: PreTrainedModel, args: TrainingConfig, encoder: PromptEncoder) -> None:
    policy.config.polia = encoder.settings.apart_from(args.method_prompt) | {"method": args.method}


def place(model: PreTrainedModel, args: TrainingConfig) -> None:
    is_quantized = quantization.bits_of(model.config)
    if args.shard and not is_quantized:
        sharding.shard(model, args.device, args.compute_dtype)
    if not is_quantized or model.device != args.device:  # an 8-bit model refuses to be moved
        model.to(args.device)
    with args.autocast():
        loading.check_logits(model)


def begin_training(policy: PreTrainedModel, args: TrainingConfig, encoder: PromptEncoder) -> None:
    note_prompt(policy, args, encoder)  # a resume may have brought its own
    align_special_tokens(policy, encoder.processor)
    if (options := args.checkpointing_options) is not None:
        own = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
        getattr(policy, "activation_checkpointing_enable", policy.gradient_checkpointing_enable)(options or None, **own)
        # That made every embedding need a gradient, so a frozen tower would run backward.
        if not args.reentrant_checkpointing:  # only the reentrant kind relies on it
            policy.disable_input_require_grads()
    policy.train().zero_grad()
