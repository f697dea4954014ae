"""Readies the model that is to be trained, and the models beside it."""

import logging
from pathlib import Path

from transformers import PreTrainedModel, set_seed
from transformers.trainer_utils import align_special_tokens

from ..models import adapters, loading, sharding
from ..models.families import can_pack
from ..models.prompts import PromptEncoder
from ..replay.vision_cache import attach_vision_cache
from .config import TrainingConfig

logger = logging.getLogger(__name__)


def make_policy(model: str | Path | PreTrainedModel, args: TrainingConfig, encoder: PromptEncoder) -> PreTrainedModel:
    policy = loading.load_model(model)
    if not can_pack(policy.config):
        logger.warning("%s gets plain replay: its image and prompt run once per rollout.", policy.config.model_type)
    loading.prepare_for_training(policy, freeze_vision=args.freeze_vision)
    attach_vision_cache(policy, args.vision_cache_gb * args.freeze_vision)
    note_prompt(policy, args, encoder)
    if args.lora_rank:
        if not policy.config.name_or_path:
            logger.warning("The model comes from no folder, so its adapters will not load until it is saved too.")
        set_seed(args.seed)  # every rank must draw the same adapters
        adapters.add_adapters(policy, args.lora_rank, args.lora_alpha or 2 * args.lora_rank, args.lora_targets)
        loading.narrow_frozen_layers(policy, args.compute_dtype)
    return policy


def note_prompt(policy: PreTrainedModel, args: TrainingConfig, encoder: PromptEncoder) -> None:
    policy.config.polia = encoder.settings.apart_from(args.method_prompt) | {"method": args.method}


def place(model: PreTrainedModel, args: TrainingConfig) -> None:
    if args.shard:
        sharding.shard(model, args.device, args.compute_dtype)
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
