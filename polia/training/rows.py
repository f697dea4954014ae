"""A run's rows: checked, split, recognised again on a resume, and loaded in the face of images that go bad."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..data.augment import augmented, usable
from ..data.fingerprint import digest
from ..data.images import Size, load_image
from ..data.rows import Row
from ..data.screening import screen
from ..data.sources import Rows
from ..data.split import hold_out, hold_out_by_order, outside_range
from ..errors import PoliaError
from ..models.prompts import Prompt, PromptEncoder
from .config import TrainingConfig

logger = logging.getLogger(__name__)

_ROWS_IN_DIGEST = 256


class CheckedRows:
    """A row keeps its index in `source`, whatever becomes of the others."""

    def __init__(
        self,
        source: Rows,
        encoder: PromptEncoder,
        args: TrainingConfig,
        check: Callable[[Row, list[Size]], int | None] = lambda *_: None,
        share: float = 0,
        *,
        trains: bool = False,
    ) -> None:
        """`check` raises PoliaError for a row that cannot be used. `share` of the rows are held out."""
        self._augment, self._seed, varied = (args.augment or ()) if trains else (), args.seed, Counter[str]()
        self._range = (trains and args.image_range) or [0, 1]

        systems: set[str | None] = set()

        def check_all(row: Row, sizes: list[Size]) -> None:
            length = encoder.check_length(row, sizes, args.max_prompt_length)
            self.extents.add((max(length, check(row, sizes) or 0), len(sizes)))
            varied.update(usable(row, self._augment) if self._augment else ())
            if len(systems) < 2:
                systems.add(row.chat[0].text if row.chat[0].role == "system" else None)

        self.source, self._encoder, self._skip_bad, self._share = source, encoder, args.skip_bad_rows, share
        self.extents: set[tuple[int, int]] = set()  # the prompts' numbers of tokens and of images
        progress = not args.disable_tqdm and args.process_index == 0
        screened = screen(source, check_all, skip_bad=args.skip_bad_rows, progress=progress)
        if trains and args.system_prompt is None and len(systems) == 1 and None not in systems:
            (encoder.settings.system_prompt,) = systems  # so that it is saved, and the model is later asked with it
        self._sizes_now, self._fingerprints = screened.sizes, screened.fingerprints
        self._outside = outside_range(screened.fingerprints, *self._range)
        self._split(screened.sizes, *hold_out(screened.fingerprints, share))
        for name in self._augment:
            if not varied[name]:
                raise PoliaError(f"augment {name} has no effect: it could make the answer of every row false")
            if spared := len(screened.rows) - varied[name]:
                logger.info("augment %s leaves out %d rows, whose answers it could make false.", name, spared)

    def _split(self, sizes: list[Any], held_out: list[int], unused: list[int]) -> None:
        self._sizes, self.held_out, self.unused, aside = sizes, held_out, unused, {*held_out, *unused, *self._outside}
        self.kept = [index for index, own in enumerate(sizes) if own is not None and index not in aside]

    def split_as_unrecorded(self) -> None:
        """For a run that has no file on its rows."""
        good = ((index, self.source[index]) for index, sizes in enumerate(self._sizes_now) if sizes is not None)
        self._split(self._sizes_now, hold_out_by_order(good, self._share), [])

    def overlap(self, other: "CheckedRows", indices: list[int]) -> dict[str, int]:
        """How many of `other`'s rows are trained on here, and how many show an image that is."""
        trained = {part for index in self.kept for part in self._fingerprints[index] or ()}
        own = [fingerprint for index in indices if (fingerprint := other._fingerprints[index])]
        return {name: sum(parts[i] in trained for parts in own) for i, name in enumerate(("rows", "images"))}

    def identify(self, saved: dict[str, Any] | None) -> dict[str, Any]:
        """What tells these rows from others. With a run's `saved` one, they take up that run's split and sizes."""
        is_same = saved and (saved["share"], len(saved["sizes"])) == (self._share, len(self.source))
        if saved and is_same:
            if saved.get("range", [0, 1]) == self._range:
                self._outside = saved.get("outside", [])
            sizes = [own and list(map(tuple, own)) for own in saved["sizes"]]
            self._split(sizes, saved["held_out"], saved.get("unused", []))
        sample = range(0, len(self.source), -(-len(self.source) // _ROWS_IN_DIGEST))
        earlier = saved["fingerprints"] if saved and is_same else [(None, None)] * len(sample)
        fingerprints = list(map(self._fingerprint, sample, earlier))
        split = {"share": self._share, "held_out": self.held_out, "unused": self.unused}
        split |= {"range": self._range, "outside": self._outside}
        return split | {"fingerprints": fingerprints, "sizes": self._sizes}

    def _fingerprint(self, index: int, earlier: Any) -> Any:
        """Of a row's labels, and of its images. A row whose image has gone bad is still the row that it was."""
        labels, content = earlier
        if self._sizes[index] is not None:
            with suppress(PoliaError):
                row = self.source[index]
                labels = digest([row.question, row.answer, row.boxes])
                content = self._fingerprints[index][0] if self._sizes[index] == self._sizes_now[index] else content
        return labels, content

    def digest_by_names(self) -> str:
        """The digest of runs that have no file on their rows, which went by the images' names."""
        rows = (self.source[index] for index in self.kept[:: -(-len(self.kept) // _ROWS_IN_DIGEST)])
        content = [(x.question, x.answer, x.boxes, [y.name for y in x.images if isinstance(y, Path)]) for x in rows]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    def prompt(self, index: int, epoch: int | None = None) -> Prompt | None:
        """None for a row that has gone bad and may be skipped. With an `epoch` it is for training, and augmented."""
        return self.attempt(index, partial(self._encode, index, epoch))

    def _encode(self, index: int, epoch: int | None) -> Prompt:
        row = self.source[index]
        images = tuple(map(load_image, row.images))
        if (sizes := [image.size for image in images]) != self._sizes[index]:
            raise PoliaError(f"its images' sizes were {self._sizes[index]} when the run began, and are now {sizes}")
        if self._sizes_now[index] is None:
            raise PoliaError("it failed the check at the start of this command")
        if self._augment and epoch is not None:
            seed = f"{self._seed} {epoch} {self._fingerprints[index][1]}"
            row = augmented(replace(row, images=images), self._augment, seed)
            return replace(self._encoder.encode(row, row.images), index=index)
        return replace(self._encoder.encode(row, images), index=index)

    def attempt(self, index: int, load: Callable[[], Prompt]) -> Prompt | None:
        try:
            return load()
        except PoliaError as error:
            if not self._skip_bad:
                raise PoliaError(f"{self.source.where(index)}: {error}; mend it, or set skip_bad_rows") from None
            logger.warning("Skipped %s: %s.", self.source.where(index), error)
            return None
