"""Samples with a vLLM engine that lives in the trainer's process and shares its device."""

import copy
import hashlib
import logging
import math
import os
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from uuid import uuid4

import numpy as np
import torch
from huggingface_hub import cached_assets_path
from transformers import PreTrainedModel

from ..errors import PoliaError
from ..models.adapters import merged_weights
from ..models.prompts import PromptEncoder
from ..planning.peaks import VLLM_BATCH_TOKENS
from .interface import OnFinished, Partial, PartialGroup, RolloutBackend, Sampling

logger = logging.getLogger(__name__)

_MAX_EXCLUDED_IDS = 1024  # vLLM's limit on a logit bias
_CPU_CACHE_BYTES = 1 << 30


def vllm_takes_drafts() -> bool:
    """Earlier releases refuse them together with a logit bias, which is how ids are excluded."""
    return tuple(map(int, version("vllm").split(".")[:2])) >= (0, 36)


@dataclass(frozen=True)
class EngineMemory:
    share: float  # of the GPU, while the engine is awake
    # vLLM's default of 1,024 leaves no room for that many of Qwen3.5's recurrent states.
    max_num_seqs: int = 256
    kv_cache_bytes: int | None = None  # by default what the share leaves
    sleeps: bool = True


@dataclass(frozen=True)
class EngineSettings:
    device: torch.device
    dtype: torch.dtype
    max_length: int  # of a prompt and its completion
    memory: EngineMemory
    seed: int = 0
    distributed: bool = False  # the process is a rank that torchrun or accelerate started
    leaves_partial: bool = False  # sampling may end early, so tokens are read as they come
    draft_tokens: int | None = None


class _Request(NamedTuple):
    group: PartialGroup
    members: list[Partial]
    prompt_ids: list[int]  # as the trainer has them


class VllmRollout(RolloutBackend):
    """The engine starts at first use, with no weights of its own: it gets the policy's each time it wakes."""

    # vLLM can put only one engine per process to sleep, so a new one replaces the last.
    _running: ClassVar["VllmRollout | None"] = None

    def __init__(self, model: PreTrainedModel, encoder: PromptEncoder, settings: EngineSettings) -> None:
        self._model, self._encoder, self._settings = model, encoder, settings
        self._sleeps = settings.device.type == "cuda" and settings.memory.sleeps
        self._engine: Any = None
        self._asleep = False

    def sync_weights(self) -> None:
        if self._sleeps or self._engine is None:
            torch.cuda.empty_cache()  # the engine cannot use what the trainer's allocator holds
        if self._engine is None:
            with _global_state_kept(self._settings.device):
                self._start()
        if self._asleep:
            self._engine.wake_up(tags=["weights"])
        self._push_weights()
        if self._asleep:
            torch.cuda.empty_cache()
            self._engine.wake_up(tags=["kv_cache"])
            self._asleep = False
        self._engine.reset_prefix_cache()
        self._engine.llm_engine.reset_encoder_cache()

    def sleep(self) -> None:
        if self._sleeps and self._engine is not None and not self._asleep:
            self._engine.sleep(level=2)  # drops the weights too
            self._asleep = True

    def _push_weights(self) -> None:
        """All of them: after a partial push the engine is corrupt, and says nothing."""
        try:
            self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": merged_weights(self._model)})
        except (KeyError, ValueError) as error:
            raise PoliaError(
                f"vLLM does not take this model's weights; set rollout to transformers: {error!s:.200}"
            ) from error

    def _start(self) -> None:
        if VllmRollout._running is not None:
            VllmRollout._running._stop()
        # Weights cross to the engine as tensors, not as messages to another process.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # each sync warns of layers that have no weights
        from vllm import LLM

        logger.info("Starting vLLM.")
        settings, config = self._settings, self._model.config
        on_gpu = {
            "enable_sleep_mode": self._sleeps,
            "gpu_memory_utilization": settings.memory.share,
            "kv_cache_memory_bytes": settings.memory.kv_cache_bytes,
            "max_num_batched_tokens": max(VLLM_BATCH_TOKENS, settings.memory.max_num_seqs),
        }
        # On a CPU, a seeded request fails when its prefill is cut in two, so the batch is large.
        on_cpu = {"enforce_eager": True, "max_num_batched_tokens": 32_768, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
        drafts = {"method": "ngram", "num_speculative_tokens": settings.draft_tokens, "prompt_lookup_max": 6}
        drafts["prompt_lookup_min"] = 2
        try:
            self._engine = LLM(
                str(_describe_model(self._model, self._encoder.processor)),
                load_format="dummy",
                dtype=str(settings.dtype).removeprefix("torch."),
                hf_overrides={"head_dtype": "float32"},  # as in the loss
                max_model_len=min(settings.max_length, config.get_text_config().max_position_embeddings),
                distributed_executor_backend="external_launcher" if settings.distributed else "uni",
                enable_prefix_caching=True,
                mm_processor_cache_gb=0,  # an image comes back an epoch later at the earliest
                # The processor normalises: a dummy load overwrites the constants that the engine would use.
                mm_device_do_normalize=False,
                limit_mm_per_prompt={"video": 0},
                logprobs_mode="processed_logprobs",  # the default ignores temperature
                generation_config="vllm",
                seed=settings.seed,
                speculative_config=drafts if settings.draft_tokens else None,
                max_num_seqs=settings.memory.max_num_seqs,
                **(on_gpu if settings.device.type == "cuda" else on_cpu),
            )
        except (AssertionError, ValueError) as error:
            raise PoliaError(
                f"vLLM cannot start; change vllm_memory if it lacks memory, or set rollout to transformers: {error}"
            ) from error
        VllmRollout._running, self._asleep = self, False
        self.sleep()  # so that the first sync, like every other, runs with no KV cache in its way

    def _stop(self) -> None:
        if self._settings.distributed:  # an engine's shutdown ends the process group too
            raise PoliaError(
                "with several processes, only one trainer in a program can use vLLM; run them as separate "
                "commands, or set rollout to transformers for the others"
            )
        self._engine.llm_engine.engine_core.shutdown()
        self._engine = VllmRollout._running = None

    def extend(self, groups: Sequence[PartialGroup], sampling: Sampling, on_finished: OnFinished) -> None:
        if len(sampling.excluded_ids) > _MAX_EXCLUDED_IDS:
            raise PoliaError(
                f"this model has {len(sampling.excluded_ids)} ids that must not be sampled, and vLLM can exclude "
                f"{_MAX_EXCLUDED_IDS}; set rollout to transformers"
            )
        engine, waiting = self._engine.llm_engine, list(groups)
        requests: dict[str, _Request] = {}
        try:
            with torch.autocast(self._settings.device.type, enabled=False):
                for group in groups:
                    requests |= self._submit(group, sampling)
                while waiting:
                    results = engine.step()
                    self.decode_steps += 1
                    for result in results:
                        _read(result, requests[result.request_id], sampling)
                    if any(output.finish_reason for result in results for output in result.outputs):
                        done, waiting = [x for x in waiting if x.is_done], [x for x in waiting if not x.is_done]
                        if any(list(map(on_finished, done))):
                            break
        finally:
            if waiting:
                engine.abort_request(list(requests))
        if waiting:
            engine.step()  # one may still be on its way, and would hold its blocks through the next reset

    def _submit(self, group: PartialGroup, sampling: Sampling) -> dict[str, _Request]:
        """Rollouts that have written the same go as one request, so that their images are processed once."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        alike, requests = defaultdict(list), {}
        for member in (member for member in group.members if not member.is_done):
            alike[tuple(member.token_ids), member.limit].append(member)
        token_ids, images = self._encoder.unexpanded(group.prompt)
        for (written, limit), members in alike.items():
            options = SamplingParams(
                n=len(members),
                max_tokens=limit - len(written),
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                stop_token_ids=sorted(sampling.stop_ids),
                ignore_eos=True,  # the stop ids alone decide
                logit_bias=dict.fromkeys(sampling.excluded_ids, -math.inf),
                logprobs=0,
                detokenize=False,
                # The members take consecutive seeds, and a rollout that goes on must not draw the same numbers again.
                seed=(members[0].key + (len(written) << 32)) % 2**62,
                output_kind=RequestOutputKind.DELTA if self._settings.leaves_partial else RequestOutputKind.FINAL_ONLY,
            )
            prompt: dict[str, Any] = {"prompt_token_ids": [*token_ids, *written]}
            prompt |= {"multi_modal_data": {"image": images}} if images else {}
            name, engine = uuid4().hex, self._engine.llm_engine
            engine.add_request(name, engine.renderer.render_cmpl([prompt])[0], options)
            requests[name] = _Request(group, members, [*group.prompt.segment.token_ids.tolist(), *written])
        return requests


def _read(result: Any, request: _Request, sampling: Sampling) -> None:
    group, members, prompt_ids = request
    if prompt_ids and result.prompt_token_ids != prompt_ids:
        raise PoliaError(
            f"vLLM made {len(result.prompt_token_ids)} prompt tokens that differ from the trainer's "
            f"{len(prompt_ids)} for {group.prompt.row.question!r:.80}; set rollout to transformers"
        )
    prompt_ids.clear()  # checked once
    for output in result.outputs:
        member = members[output.index]
        for token, logprobs in zip(output.token_ids, output.logprobs or (), strict=True):
            member.append(token, logprobs[token].logprob, sampling.stop_ids)
        if output.finish_reason:  # also at the model's own limit on length
            member.limit = len(member.token_ids)


def _describe_model(model: PreTrainedModel, processor: Any) -> Path:
    """A folder with the config, and the processor that scales images as the trainer does.

    It is named by its content, since vLLM keys its compiled graphs by the path.
    """
    config, home = copy.deepcopy(model.config), cached_assets_path("polia", "vllm")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    # A tied head is not loaded, so a sync would miss any copy that the engine has made of it.
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        draft = Path(scratch) / "draft"
        for part in (config, processor):
            part.save_pretrained(draft)
        content = b"".join(path.read_bytes() for path in sorted(draft.rglob("*")) if path.is_file())
        folder = home / hashlib.sha256(content).hexdigest()[:16]
        with suppress(OSError):  # another rank or an earlier run has made it
            draft.rename(folder)
    return folder


@contextmanager
def _global_state_kept(device: torch.device) -> Iterator[None]:
    """An engine's start seeds every global generator, and sets the precision of fp32 products and torch's threads."""
    threads = torch.get_num_threads()
    python, numpy, precision = random.getstate(), np.random.get_state(), torch.backends.cuda.matmul.fp32_precision
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    torch.set_num_threads(threads)
    random.setstate(python)
    np.random.set_state(numpy)
    if precision == "tf32":
        torch.set_float32_matmul_precision("high")
