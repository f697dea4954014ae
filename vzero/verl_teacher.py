"""Has verl's teacher score each rollout under both crops, rather than under the student's own prompt."""

import asyncio
import random
from typing import Any

import ray
import torch
from PIL import Image
from torch import Tensor
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ, AgentLoopWorkerTQ
from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

from polia.adapters.verl.samples import read_sample
from polia.adapters.verl.settings import read_section
from polia.errors import PoliaError
from polia.models.prompts import thickened

from .options import GateSettings
from .teacher import AFTER_CROP, BEFORE_CROP
from .views import check_views, make_views

_Worker: Any = AgentLoopWorkerTQ.__ray_actor_class__  # Ray's wrapper cannot be subclassed


class TwoViewWorker(_Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._negative = read_section(self.config, "vzero", GateSettings).negative_view
        self._prompts = create_continuous_token_builder(
            self.tokenizer,
            hf_model_type=self.hf_model_type,
            chat_template_kwargs=self.config.data.get("apply_chat_template_kwargs", {}),
            mm_processor_kwargs=self.mm_processor_kwargs,
            processor=self.processor,
        )

    async def _agent_loop_postprocess(self, output: Any, validate: bool, **sample: Any) -> None:
        if isinstance(output, list):
            raise PoliaError("an agent loop that returns several outputs for one rollout is not supported")
        if not validate and not self.config.distillation.distillation_loss.use_task_rewards:
            output.reward_score = 0.0  # or verl would ask for the row's answer
        await super()._agent_loop_postprocess(output, validate, **sample)

    async def _compute_teacher_logprobs(
        self, output: Any, prompt_ids: list[int], response_ids: list[int], validate: bool, sample_kwargs: dict[str, Any]
    ) -> None:
        """Leaves `teacher_logprobs` [prompt + response, views], placed by the student's positions."""
        if validate:
            return
        crops = await asyncio.to_thread(self._crops, sample_kwargs)
        views = await asyncio.gather(*(self._score(crop, output, sample_kwargs) for crop in crops))
        # As in verl, entry t is about token t + 1, so the last one is about nothing.
        around = (0, 0, len(prompt_ids) - 1, 1)
        output.extra_fields["teacher_logprobs"] = torch.nn.functional.pad(torch.stack(views, dim=1), around)

    def _crops(self, sample: dict[str, Any]) -> list[Image.Image]:
        row, _ = read_sample(sample)
        check_views(row, self._negative)
        # The gate compares a group's rollouts, so they must all get the same negative.
        return make_views(row, self._negative, random.Random(f"views {sample['global_steps']} {sample['index']}"))

    async def _score(self, crop: Image.Image, output: Any, sample: dict[str, Any]) -> Tensor:
        """The response's log-probs, [T], where the last user turn goes on with the crop."""
        *earlier, last = sample["raw_prompt"]
        if last["role"] != "user":
            raise PoliaError(
                f"the crop is added to the prompt's last turn, which is the {last['role']}'s, not a user's"
            )
        content = [{"type": "text", "text": last["content"]}] if isinstance(last["content"], str) else last["content"]
        image = next((part for part in content if part["type"] == "image"), {})
        limits = {name: image[name] for name in ("min_pixels", "max_pixels") if name in image}
        before, after = ({"type": "text", "text": text} for text in (BEFORE_CROP, AFTER_CROP))
        shown = {"type": "image", "image": thickened(crop), **limits}
        messages = [*earlier, last | {"content": [*content, before, shown, after]}]
        images, videos, audios = await self.dataset_cls.process_multi_modal_info(
            messages, image_patch_size=self.processor.image_processor.patch_size, config=self.config.data
        )
        media = {"images": images, "videos": videos, "audios": audios}
        prompt_ids = await asyncio.to_thread(self._prompts.build_initial_tokens, messages, **media)
        token_ids, logprobs = await self.teacher_server_manager.compute_teacher_logprobs_single(
            sequence_ids=prompt_ids + output.response_ids,
            multi_modal_data=media,
            mm_processor_kwargs=output.mm_processor_kwargs,
            routing_key=sample.get(self.teacher_key),
        )
        response = slice(len(prompt_ids) - 1, -1)
        if token_ids[response, 0].tolist() != output.response_ids:
            raise PoliaError("the teacher scored other tokens than the student wrote; both need the same processor")
        return logprobs[response, 0]


class TwoViewManager(AgentLoopManagerTQ):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.agent_loop_workers_class = ray.remote(TwoViewWorker)
