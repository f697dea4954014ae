"""A saved model's README: its settings, its scores, and how to prompt it without polia."""

from collections.abc import Iterable
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import ModelCardData

from ..data.rows import Row
from ..files import write_whole
from ..models.adapters import has_adapters
from ..settings import Settings

CARD_MARK = "<!-- Written by polia. -->"
_SERVING_TEMPLATE = "serving_template.jinja"
_SCORES = {"accuracy": "Accuracy", "iou": "IoU", "precision": "Precision", "recall": "Recall", "f1": "F1"}
_ALWAYS_SHOWN = ("learning_rate", "group_size", "kl_coef", "omega", "seed", "max_completion_length")
_OF_TRAINER = ("max_steps", "warmup_steps", "weight_decay", "max_grad_norm", "lr_scheduler_type")
_FRAMES = {
    "thousandths": "thousandths of the image's width and height",
    "fractions": "fractions of the image's width and height",
    "pixels": "pixels of the image",
    "resized": "pixels of the image as the processor resized it, whose sides are `image_grid_thw` times the patch size",
}


def write_model_card(trainer: Any, draft: Path, folder: Path, **metadata: Any) -> None:
    """Into `draft`, for a model that will lie in `folder`."""
    args, encoder = trainer.args, trainer.encoder
    step = trainer.state.global_step if trainer.kept_step is None else trainer.kept_step
    base = str(trainer.method.settings["model"])
    is_local = Path(base).expanduser().is_dir()  # its path is nobody else's business
    header: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "image-text-to-text"}
    header |= {"tags": ["polia", args.method]} | ({} if is_local or not base else {"base_model": base})
    *system, (_, (*_, text)) = encoder.turns(Row("\0"))
    scored = (x for x in reversed(trainer.state.log_history) if x["step"] <= step and "eval_seconds/total" in x)
    last: dict[str, float] = next(scored, {})
    card = _template().render(
        header=ModelCardData(**header | metadata).to_yaml(),
        mark=CARD_MARK,
        base=Path(base).name if is_local else base,
        method=args.method,
        step=step,
        rows=(len(trainer.train_dataset), len(trainer.eval_dataset or ())),
        scored_step=last.get("step"),
        scores={heading: last[f"eval_{name}"] for name, heading in _SCORES.items() if f"eval_{name}" in last},
        settings=_settings(args) | {name: x for name, x in trainer.method.settings.items() if name == "rewards"},
        system=system[0].text if system else None,
        ending=text[1:],
        options=encoder.template_options,
        drops_opening=encoder.drops_opening,
        stop_ids=sorted(trainer.sampler.stop_ids),
        excluded=_ranges(trainer.sampler.excluded_ids),
        frame=_FRAMES[encoder.settings.box_frame],
        is_adapter=has_adapters(trainer.model),
        serving_template=_SERVING_TEMPLATE,
    )
    write_whole(draft / card_name(folder), card)
    if encoder.drops_opening:
        opened = f"{{% set prompt %}}{encoder.processor.chat_template.removesuffix(chr(10))}{{% endset %}}"
        write_whole(draft / _SERVING_TEMPLATE, opened + r"{{ prompt.removesuffix('<think>\n') }}")


def card_name(folder: Path) -> str:
    """A README of the user's own is left as it is."""
    readme = folder / "README.md"
    return "MODEL_CARD.md" if readme.is_file() and CARD_MARK.encode() not in readme.read_bytes() else readme.name


def _settings(args: Any) -> dict[str, Any]:
    """polia's own that were changed, and the main ones of Trainer's. None of them holds a path or a key."""
    own = {x.name for base in type(args).__mro__ if base.__module__.endswith("options") for x in fields(base)}
    changed = Settings.changed(args, *own - {"resume_from_checkpoint", "instruction", "system_prompt"}, *_OF_TRAINER)
    values = {name: getattr(args, name) for name in sorted({*changed, *_ALWAYS_SHOWN}) if hasattr(args, name)}
    return {name: getattr(value, "value", value) for name, value in values.items()}


def _ranges(token_ids: Iterable[int]) -> str:
    runs = [[token for _, token in run] for _, run in groupby(enumerate(token_ids), lambda pair: pair[1] - pair[0])]
    return f"[{', '.join(f'*range({run[0]}, {run[-1] + 1})' if run[1:] else str(run[0]) for run in runs)}]"


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    # As Python, with nothing that could end a code span or a table's cell.
    environment.filters["literal"] = lambda value: repr(value).replace("`", r"\x60").replace("|", r"\x7c")
    return environment.get_template("model_card.md")
