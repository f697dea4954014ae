"""`polia plan` and `vzero plan`: a training command's memory, with no GPU, weights or rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import Any

from ..models.loading import load_config
from ..planning.peaks import GB
from ..planning.shapes import Shape
from ..rollout.sampler import wants_vllm
from ..settings.options import PlanOptions
from ..settings.parser import parse_settings
from .fitting import Workload, describe, plan
from .method import Method
from .policy import check_models


@dataclass
class _OnPaper(PlanOptions):
    """Goes before a trainer's config class. It needs no GPU and no other process."""

    def __post_init__(self: Any) -> None:
        self.check()
        self.bf16 = not self.fp16 if self.bf16 is None else self.bf16
        self.refuse_changed("on a plan, which is for a GPU", "use_cpu")
        self.use_cpu = True
        self.resolve()

    @property
    def distributed(self) -> bool:
        return self.processes > 1

    @property
    def world_size(self) -> int:
        return self.processes


def main(
    program: str, arguments: Sequence[str], inputs: type, config: type, make: Callable[[Any, Any], Method]
) -> None:
    """`make` gives the method from the parsed `inputs` and `config`."""
    data = "data", list[str] | None, field(default=None, metadata={"help": "Not read."})
    classes = (
        make_dataclass("Inputs", [data], bases=(inputs,), kw_only=True),
        make_dataclass("Config", [], bases=(_OnPaper, config)),
    )
    given, args = parse_settings(f"{program} plan", arguments, *classes, writes=False)
    method, model = make(given, args), load_config(given.model)
    check_models(given.model, model, method)
    evaluates = args.eval_strategy != "no" and (given.eval_data or args.eval_share)
    work = Workload(
        Shape.of(model, args.lora_targets),
        "cuda",
        args.gpu_memory * GB,
        prompt_tokens=args.max_prompt_length,
        images=1,
        max_pixels=args.prompt_settings.completed_for(model, args.method_prompt).max_pixels,
        evaluated_rows=256 * bool(evaluates),
        vllm=wants_vllm(args, model, on_gpu=True),
    )
    print(describe(plan(method, work), method, work))
    print("No rows were read: each prompt counts as one image and max_prompt_length tokens. Training measures its own.")
