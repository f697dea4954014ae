"""verl has neither a CPU platform nor an inference server for one, so this registers both.

Every process of a job imports it, through `VERL_USE_EXTERNAL_MODULES`. All the rest is verl's own.
"""

# ruff: noqa: E402

import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = SimpleNamespace(
        **dict.fromkeys(["memory_allocated", "memory_reserved", "empty_cache", "synchronize"], int),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved", "is_available"], int),
        mem_get_info=lambda: (0, 0),
        get_device_name=lambda: "CPU",
    )

    def current_device(self):
        return "cpu"

    def set_allocator_settings(self, settings):
        pass


set_platform(CpuPlatform())  # before any module of verl's asks for it

import ray
import transfer_queue
import transformers as hf
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

from polia.segments import Segment
from tests import tiny

FOLDER = Path(os.environ.get("VERL_TEST_FOLDER", ""))

# A random model writes no boxes, so the student's server reads these out. None fails, which leaves a group of
# three, and has verl add a padding row. The boxes are in a frame of 140 x 84.
SCRIPT = {
    "Cups?": [
        "<think>[7, 7, 56, 42] and [70, 42, 126, 77]</think><answer>2</answer>",
        "[72, 42, 126, 77], [9, 7, 56, 40]<answer>2</answer>",
        "[7, 7, 56, 42] [0, 70, 9, 80]<answer>1</answer>",
        "<think>[10, 9, 56, 42]</think><answer>2</answer>",
    ],
    "Cats?": ["[20, 14, 100, 70]<answer>1</answer>", None, "[22, 14, 100, 66] no", "[22, 14, 100, 66] no"],
}


class Server:
    def __init__(self, path):
        self.processor, self.served = hf.AutoProcessor.from_pretrained(path), Counter()
        self.model = hf.AutoModelForImageTextToText.from_pretrained(path)

    def generate(self, prompt_ids, sampling_params, image_data, **_):
        if "prompt_logprobs" in sampling_params:
            return self.score(prompt_ids, image_data)
        tokenizer = self.processor.tokenizer
        question = next(question for question in SCRIPT if question in tokenizer.decode(prompt_ids))
        self.served[question] += 1
        text = SCRIPT[question][(self.served[question] - 1) % 4]
        return TokenOutput(token_ids=tokenizer.encode(text + "<|im_end|>"), extra_fields={"global_steps": 0})

    def score(self, token_ids, images):
        """In the layout of verl's vLLM server: entry t is about token t + 1, and the last is filler."""
        first = Segment(torch.tensor(token_ids[:1]), dict(self.processor.image_processor(images, return_tensors="pt")))
        logprobs = tiny.plain_logprobs(self.model, [first], token_ids[1:]).tolist()
        fields = {"prompt_ids": [*token_ids[1:], 0], "prompt_logprobs": [*logprobs, 0.0]}
        return TokenOutput(token_ids=[0], extra_fields={key: [[x] for x in xs] for key, xs in fields.items()})


class Replica(RolloutReplica):
    async def launch_servers(self):
        self._server_handle = ray.remote(Server).remote(self.model_config.path)
        self._server_address = f"server {self.replica_rank}"

    async def init_colocated(self, resource_pool):
        await self.launch_servers()


class Recorder(BaseRollout):
    """Takes the weights that verl sends to its servers, and saves them with the step's data."""

    async def update_weights(self, weights, global_steps, **_):
        weights = dict(weights)
        if global_steps and dist.get_rank() == 0:
            listed = transfer_queue.kv_list("train").get("train", {})  # empty at the start of a resume
            keys = sorted(key for key, tag in listed.items() if not tag.get("is_prompt"))
            samples = (transfer_queue.kv_batch_get([key], "train") for key in keys)
            columns = [{name: one[name][0] for name in list(one.keys())} for one in samples]
            torch.save((weights, columns), FOLDER / f"step-{global_steps}")

    async def resume(self, tags):
        pass

    async def release(self):
        pass


RolloutReplicaRegistry.register("scripted", lambda: Replica)
_ROLLOUT_REGISTRY["scripted", "async"] = f"{__name__}.Recorder"
if "VERL_TEST_FOLDER" in os.environ and "RANK" in os.environ:
    # Through a file, since a TCP store would listen on every interface.
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=f"file://{FOLDER}/store", rank=rank, world_size=ranks)
