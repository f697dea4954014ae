"""Which tokens end a completion, which can never be in one, and what text each stands for."""

import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel

_PLACEHOLDERS = ("image_token", "video_token", "audio_token")


def stop_ids(model: PreTrainedModel, tokenizer: Any) -> frozenset[int]:
    """Every end token that the tokenizer, the model or its generation settings declare."""
    found: set[Any] = set()
    for source in (tokenizer, model.generation_config, model.config, model.config.get_text_config()):
        declared = getattr(source, "eos_token_id", None)
        found.update(declared if isinstance(declared, list | tuple) else [declared])
    return frozenset(found - {None})


def excluded_ids(model: PreTrainedModel, processor: Any) -> tuple[int, ...]:
    """Placeholders, which replay would try to fill with an image, and head rows beyond the tokenizer."""
    vocab = model.get_output_embeddings().out_features
    holders = (model.config, processor)
    placeholders = {getattr(holder, f"{name}_id", None) for holder in holders for name in _PLACEHOLDERS}
    unused = set(range(vocab)) - set(processor.tokenizer.get_vocab().values())
    return tuple(sorted(unused | {token for token in placeholders if token is not None and token < vocab}))


class Vocabulary:
    def __init__(self, processor: Any) -> None:
        self._tokenizer = tokenizer = processor.tokenizer
        controls = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        controls |= {str(getattr(processor, name, None) or "") for name in _PLACEHOLDERS}
        openings = [f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in controls if len(text) > 1]
        self._control_opening = re.compile("|".join(openings) or "(?!)")
        # Some decoders drop the space at the start of a text, so a token is decoded after another one.
        self._anchor = self.encode("a")
        self._anchor_length = len(self.decode(self._anchor))
        self._pieces: dict[int, str] = {}

    def as_text(self, text: str) -> str:
        """Puts a zero-width space into anything that spells a control token, so that it stays text."""
        return self._control_opening.sub("\\g<0>\u200b", text)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def piece(self, token_id: int) -> str:
        """The text of one token. Part of a multi-byte character reads as U+FFFD."""
        if token_id not in self._pieces:
            self._pieces[token_id] = self.decode([*self._anchor, token_id])[self._anchor_length :]
        return self._pieces[token_id]
