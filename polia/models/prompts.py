"""Turns a row into the tokens and pixels that a model reads."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

from jinja2 import TemplateError
from PIL import Image
from transformers import PreTrainedConfig

from ..data.chats import Turn, with_ending
from ..data.images import Size, load_image
from ..data.rows import Box, Row
from ..errors import PoliaError
from ..segments import Images, Segment
from ..settings.options import BoxFrame, PromptOptions
from .families import family_of
from .formats import ReplyFormat, asked_format
from .vocabulary import Vocabulary

DEFAULT_INSTRUCTION = (
    "Reason inside <think></think>, and give each useful region as JSON: "
    '{"bbox_2d": [x_min, y_min, x_max, y_max]}. '
    "Check your reasoning inside <rethink></rethink>. End with a short answer inside <answer></answer>."
)
DEFAULT_MAX_PIXELS = 200_704
# Qwen's processors refuse an aspect ratio above 200.
_MAX_ASPECT_RATIO = 100
_OPEN_REASONING = "<think>\n"
_OWN_FORMAT = ReplyFormat()


@dataclass(kw_only=True)
class PromptSettings(PromptOptions):
    """How a model is prompted. It is saved in the model's config, so that a later run prompts it alike."""

    @property
    def prompt_settings(self) -> "PromptSettings":
        """These fields alone, out of a command's settings."""
        return PromptSettings(**{setting.name: getattr(self, setting.name) for setting in fields(PromptSettings)})

    def apart_from(self, other: "PromptSettings") -> dict[str, Any]:
        """The settings that are set, and not simply `other`'s."""
        return {name: value for name, value in vars(self).items() if value not in (None, getattr(other, name))}

    def completed_for(self, config: PreTrainedConfig, method: "PromptSettings | None" = None) -> "PromptSettings":
        """Fills what is unset from the model's saved settings, then the method's, and then the family's."""
        family = family_of(config)
        settings = PromptSettings(instruction=DEFAULT_INSTRUCTION, max_pixels=DEFAULT_MAX_PIXELS)
        settings = replace(settings, **(method or _UNSET).apart_from(_UNSET))
        settings = replace(settings, box_frame=family.box_frame or settings.box_frame)
        if family.limit_pixels is None:
            settings = replace(settings, max_pixels=None)
        saved = {name: value for name, value in getattr(config, "polia", {}).items() if name != "method"}
        for source in (PromptSettings(**saved), self):
            settings = replace(settings, **source.apart_from(_UNSET))
        if settings.box_frame is None:
            raise PoliaError(
                f"set box_frame to the coordinates that {config.model_type} writes: {', '.join(get_args(BoxFrame))}"
            )
        if family.limit_pixels is None and (settings.min_pixels or settings.max_pixels):
            raise PoliaError(f"min_pixels and max_pixels are not supported for {config.model_type}")
        if settings.min_pixels and settings.max_pixels and settings.min_pixels > settings.max_pixels:
            raise PoliaError(f"min_pixels ({settings.min_pixels}) is above max_pixels ({settings.max_pixels})")
        return settings


_UNSET = PromptSettings()
# No boxes are asked for, so any frame will do. Small details need more pixels than POLIA's objects.
VZERO_PROMPT = PromptSettings(instruction="", thinking=False, box_frame="pixels", max_pixels=1_003_520)


@dataclass(frozen=True)
class Prompt:
    row: Row
    segment: Segment
    image_size: Size  # of the first image as displayed; (1, 1) with no image
    frame_size: Size  # the same image's width and height in the model's coordinates
    images: tuple[Image.Image, ...] = ()  # decoded, so that nothing has to open them again
    prepared: Any = None  # what the method has made of the row ahead of its step
    index: int | None = None  # of its row, among the run's
    reply_format: ReplyFormat = _OWN_FORMAT

    @property
    def scale(self) -> list[float]:
        """Pixels for each of the model's units, along x and y."""
        return [pixels / units for pixels, units in zip(self.image_size, self.frame_size, strict=True)]

    def to_pixels(self, box: Box) -> Box:
        return _rescale(box, self.frame_size, self.image_size)

    def to_frame(self, box: Box) -> Box:
        return _rescale(box, self.image_size, self.frame_size)


def _rescale(box: Box, source: Size, target: Size) -> Box:
    x_min, y_min, x_max, y_max = (value * target[i % 2] / source[i % 2] for i, value in enumerate(box))
    return x_min, y_min, x_max, y_max


class PromptEncoder:
    def __init__(
        self, processor: Any, config: PreTrainedConfig, settings: PromptSettings, method: PromptSettings = _UNSET
    ) -> None:
        if getattr(processor, "image_processor", None) is None or not getattr(processor, "chat_template", None):
            raise PoliaError(f"{config.model_type} is not an image-text model with a chat template")
        self.processor = processor
        self.vocabulary = Vocabulary(processor)
        self._thinks_by_default = self._apply_template([Turn("user", ("?",))]).endswith(_OPEN_REASONING)
        self._has_switch = "enable_thinking" in str(processor.chat_template)
        if settings.thinking is not None and not self._has_switch and settings.thinking != self._thinks_by_default:
            state = "on" if settings.thinking else "off"
            raise PoliaError(f"thinking is {state}, but the chat template of {config.model_type} has no such mode")
        self.settings = self._suited(settings.completed_for(config, method), settings, config)
        limit_pixels = family_of(config).limit_pixels
        if limit_pixels is not None and self.settings.max_pixels is not None:
            limit_pixels(processor.image_processor, self.settings.min_pixels, self.settings.max_pixels)
        self._counts_patches = limit_pixels is not None
        self._added_tokens: dict[Hashable, int] = {}

    def _suited(self, settings: PromptSettings, given: PromptSettings, config: PreTrainedConfig) -> PromptSettings:
        """Lets the model reason as it is asked to. One that polia has trained stays prompted as it was."""
        if "method" in getattr(config, "polia", {}) or self._thinks_by_default:
            return settings
        if self._has_switch:  # left unset, it would close an empty block before the model's first token
            asks = settings.thinking is None and "<think" in f"{settings.instruction}{settings.system_prompt}"
            return replace(settings, thinking=True) if asks else settings
        if given.instruction is None and settings.instruction == DEFAULT_INSTRUCTION:
            tag = family_of(config).reasoning_tag
            return replace(settings, instruction=DEFAULT_INSTRUCTION.replace("<think></think>", f"<{tag}></{tag}>"))
        return settings

    @property
    def opening(self) -> str:
        """The tag with which the prompt has opened the reasoning, if it has. It counts as the completion's."""
        return "<think>" * (bool(self.settings.thinking) if self._has_switch else self._thinks_by_default)

    @property
    def drops_opening(self) -> bool:
        """Whether the chat template opens the reasoning where we leave that to the model."""
        return self._thinks_by_default and not self.opening and self.settings.thinking is None

    @property
    def pixel_limits(self) -> dict[str, int | None]:
        """Those that really apply. The least area is the processor's own, unless it was set."""
        least = (
            getattr(self.processor.image_processor, "size", {}).get("shortest_edge") if self._counts_patches else None
        )
        return {"min_pixels": least, "max_pixels": self.settings.max_pixels}

    def encode(self, row: Row, decoded: Sequence[Any] = ()) -> Prompt:
        images = tuple(decoded or map(load_image, row.images))
        segment, size, frame = self._process(self._render(row), images), (1, 1), (1, 1)
        if images:
            size = images[0].size
            frame = frame_size(self.settings.box_frame, size, segment.images, self.processor.image_processor)
        return Prompt(row, segment, size, frame, images, reply_format=self.reply_format(row))

    def reply_format(self, row: Row) -> ReplyFormat:
        """What the instruction or the system prompt asks for, or else the question, or else polia's own."""
        system, instruction = self._framing(row)
        asked = asked_format(f"{system}\n{instruction}")
        in_question = not instruction and any(mark in row.question for mark in ("<answer>", "<think", "\\boxed"))
        return asked or (asked_format(row.question) if in_question else None) or _OWN_FORMAT

    def _framing(self, row: Row) -> tuple[str, str]:
        """The system prompt and the instruction. The default instruction gives way to a system prompt's format."""
        system = row.chat[0].text if row.chat[0].role == "system" else self.settings.system_prompt or ""
        instruction = self.settings.instruction or ""
        is_default = instruction.replace("thinking>", "think>") == DEFAULT_INSTRUCTION
        return system, "" if is_default and asked_format(system) else instruction

    def turns(self, row: Row) -> list[Turn]:
        """The whole prompt, as the chat template gets it."""
        (system, instruction), turns = self._framing(row), list(row.chat)
        if not row.turns:
            turns = [Turn("user", (*turns[0].parts[:-1], f"{row.question}\n{instruction}".strip()))]
        elif instruction:
            turns = with_ending(turns, instruction)
        return [Turn("system", (system,)), *turns] if system and turns[0].role != "system" else turns

    def unexpanded(self, prompt: Prompt) -> tuple[list[int], list[Image.Image]]:
        """For an engine that runs the processor itself: the ids, with one placeholder per image, and the images."""
        text = self._render(prompt.row)
        token_ids = self.processor.tokenizer.encode(text, add_special_tokens=not self._has_start_token(text))
        return token_ids, [thickened(image) for image in prompt.images]

    def length(self, row: Row, sizes: list[Size], branch: tuple[str, Size, str] | None = None) -> int:
        """The prompt's length in tokens, with a `branch` as in `encode_branches`. No image of the row is opened."""
        text = self._render(row, branch and (branch[0], branch[2]))
        opening = self._tokens_added_by((), layout=None)
        images = sum(self._image_tokens(size) - opening for size in [*sizes, *(branch[1:2] if branch else ())])
        return len(self.vocabulary.encode(text)) + opening + images

    def check_length(self, row: Row, sizes: list[Size], limit: int, branch: tuple[str, Size, str] | None = None) -> int:
        if (length := self.length(row, sizes, branch)) > limit:
            owner = "the teacher's" if branch else "the"
            raise PoliaError(f"{owner} prompt has {length} tokens, more than max_prompt_length ({limit})")
        return length

    def _image_tokens(self, size: Size) -> int:
        """Real data has a new size in almost every row, and the processor is too slow to run on each."""
        if not self._counts_patches:
            return self._tokens_added_by((size,), layout=size)
        images = self.processor.image_processor
        patches = images.get_number_of_image_patches(*reversed(_thickened_size(size)), {})
        if not hasattr(images, "merge_size"):  # SmolVLM, whose tokens follow from its rows and columns of tiles
            return self._tokens_added_by((size,), layout=patches)
        # Qwen gives each block of patches one token, so one image measures the tokens around any image.
        if "frame" not in self._added_tokens:
            self._added_tokens["frame"] = self._tokens_added_by((size,), size) - patches // images.merge_size**2
        return self._added_tokens["frame"] + patches // images.merge_size**2

    def _tokens_added_by(self, sizes: tuple[Size, ...], layout: Hashable) -> int:
        """By the processor, on blank images. It runs once for each `layout`."""
        if layout not in self._added_tokens:
            blanks = tuple(Image.new("RGB", size) for size in sizes)
            segment = self._process(text := self._render(Row("?", blanks)), blanks)
            self._added_tokens[layout] = len(segment.token_ids) - len(self.vocabulary.encode(text))
        return self._added_tokens[layout]

    def encode_branches(self, prompt: Prompt, before: str, crops: Sequence[Image.Image], after: str) -> Segment:
        """Prompts that go on past the question with `before`, one of `crops`, and `after`.

        Returns the segment that they share, with the rest of each prompt as a child. `prompt` is this encoder's.
        """
        placeholder = self.processor.image_token
        own_text, text = self._render(prompt.row), self._render(prompt.row, (before, after))
        # A placeholder is a token by itself, so a cut there changes no token.
        head, _, tail = text.rpartition(placeholder)
        branches = tuple(self._process(placeholder + tail, [crop], opens=False) for crop in crops)
        (own_start, found, own_end), (start, _, end) = (x.rpartition(placeholder) for x in (own_text, head))
        if not found or own_start != start:  # no image, or a template that puts the new text before it
            return replace(self._process(head, prompt.images), children=branches)
        # Only the text after the last image differs from the prompt's, so its pixels need not be scaled again.
        old, new = (self.vocabulary.encode(placeholder + ending)[1:] for ending in (own_end, end))
        return replace(prompt.segment.with_ending(len(old), new), children=branches)

    def _render(self, row: Row, around_extra: tuple[str, str] | None = None) -> str:
        as_text = self.vocabulary.as_text
        turns = [Turn(role, tuple(part and as_text(part) for part in parts)) for role, parts in self.turns(row)]
        if around_extra:
            turns[-1] = Turn("user", (*turns[-1].parts, around_extra[0], None, around_extra[1]))
        rendered = self._apply_template(turns, **self.template_options)
        if turns[0].role == "system" and not all(part.strip() in rendered for part in turns[0].parts if part):
            raise PoliaError("the model's chat template leaves out a system prompt; give that text as instruction")
        # Where thinking is unset and the template has a switch, the tag is left to the model.
        return rendered if self.opening else rendered.removesuffix(_OPEN_REASONING)

    @property
    def template_options(self) -> dict[str, bool]:
        thinking = self.settings.thinking
        return {"enable_thinking": thinking} if self._has_switch and thinking is not None else {}

    def _apply_template(self, turns: Sequence[Turn], **options: Any) -> str:
        messages = as_messages(turns)
        try:
            return self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
        except TemplateError as error:
            raise PoliaError(f"the model's chat template refuses these messages: {error}") from None

    def _process(self, text: str, images: Sequence[Image.Image], *, opens: bool = True) -> Segment:
        inputs = self.processor(
            text=[text],
            images=[[thickened(image) for image in images]] if images else None,
            add_special_tokens=opens and not self._has_start_token(text),
            return_tensors="pt",
        )
        token_ids = inputs.pop("input_ids")
        inputs.pop("attention_mask", None)
        types = {name: inputs.pop(name) for name in list(inputs) if name.endswith(("type_ids", "cross_attention_mask"))}
        return Segment(token_ids[0], Images(inputs), types)

    def _has_start_token(self, text: str) -> bool:
        start_token = self.processor.tokenizer.bos_token
        return bool(start_token) and text.startswith(start_token)


def as_messages(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    return [
        {"role": role, "content": [{"type": "image"} if x is None else {"type": "text", "text": x} for x in parts]}
        for role, parts in turns
    ]


def frame_size(frame: BoxFrame | None, image_size: Size, tensors: Mapping[str, Any], image_processor: Any) -> Size:
    """An image's width and height in a model's coordinates. `tensors` are what the processor made of it."""
    if frame != "resized":
        return {"thousandths": (1000, 1000), "fractions": (1, 1)}.get(str(frame), image_size)
    if "image_grid_thw" not in tensors:
        raise PoliaError('box_frame "resized" needs a processor that reports its patch grid, as Qwen\'s do')
    _, rows, columns = tensors["image_grid_thw"][0].tolist()
    return columns * image_processor.patch_size, rows * image_processor.patch_size


def thickened(image: Image.Image) -> Image.Image:
    """Stretches a very thin image. Unlike padding, that leaves each box at the same share of each side."""
    size = _thickened_size(image.size)
    return image if size == image.size else image.resize(size)


def _thickened_size(size: Size) -> Size:
    least = -(-max(size) // _MAX_ASPECT_RATIO)
    return max(size[0], least), max(size[1], least)
