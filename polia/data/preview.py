"""`polia preview`: checks data with no model, sums it up, and draws examples."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add
from pathlib import Path
from random import Random

import numpy as np

from ..errors import PoliaError
from ..settings.parser import parse_settings
from ..terminal import printable
from .augment import AUGMENTATIONS, augmented
from .columns import unread_columns
from .drawing import check_output, contact_sheet, save_picture, with_boxes
from .images import Size, load_image
from .options import PreviewInputs
from .rows import Row
from .screening import screen

_EXAMPLES, _SIDE, _COLUMNS = 24, 280, 6
_LISTED = 6
_SMALL = 0.05  # of the image's side; at the default size that is under one image token


class _Tally:
    def __init__(self) -> None:
        self.counts, self.labels, self.unread = Counter[str](), Counter[str](), set[str]()
        self.answers: dict[str, Counter[str]] = defaultdict(Counter)  # by category
        self.box_sides: list[float] = []  # as shares of the image's
        self.files: set[Path] = set()

    def add(self, row: Row, sizes: list[Size]) -> None:
        self.counts.update(images=bool(sizes), answers=row.answer is not None, boxes=bool(row.boxes))
        self.labels.update(row.labels)
        self.unread.update(unread_columns(row))
        self.files.update(image for image in row.images if isinstance(image, Path))
        if row.answer is not None and not row.answer_box:
            self.answers[str(row.extra.get("category", ""))][row.answer.lower()] += 1
        self.box_sides += [math.sqrt((x[2] - x[0]) * (x[3] - x[1]) / math.prod(sizes[0])) for x in row.boxes]

    def lines(self) -> Iterator[str]:
        yield "Rows with " + ", ".join(f"{name}: {self.counts[name]:,}" for name in ("images", "answers", "boxes"))
        by_category = self.answers if len(self.answers) <= _LISTED else {"": sum(self.answers.values(), Counter())}
        for category, answers in sorted(by_category.items()):
            yield f"Answers{f' to {printable(category)}' * bool(category)}: {_shares(answers)}"
        if self.labels:
            yield f"Labels: {_shares(self.labels)}"
        if self.box_sides:
            low, median, high = np.quantile(self.box_sides, [0.05, 0.5, 0.95])
            small = sum(side < _SMALL for side in self.box_sides)
            yield (
                f"Boxes: {len(self.box_sides):,}. Their side is {median:.0%} of the image's, and for nine in ten "
                f"{low:.0%} to {high:.0%}. {small:,} are under {_SMALL:.0%}."
            )
        yield f"Unread columns: {printable(', '.join(sorted(self.unread)), 500) or 'none'}"


def _shares(counts: Counter[str]) -> str:
    listed = ", ".join(f"{printable(name, 20)} {n / counts.total():.0%}" for name, n in counts.most_common(_LISTED))
    return listed + f", and {len(counts) - _LISTED:,} more" * (len(counts) > _LISTED)


def main(arguments: Sequence[str]) -> None:
    (inputs,) = parse_settings("polia preview", arguments, PreviewInputs, writes=False)
    if unknown := [name for name in inputs.augment or () if name not in AUGMENTATIONS]:
        raise PoliaError(f"augment may be {', '.join(AUGMENTATIONS)}, not {unknown[0]}")
    check_output(output := Path(inputs.output), ())
    tally, source = _Tally(), reduce(add, inputs.load((inputs.data, inputs.image_root))[0])
    rows, faults, sizes, fingerprints = screen(source, tally.add, skip_bad=True, progress=True)
    check_output(output, tally.files)
    images = {own[1] for own, has_images in zip(fingerprints, sizes, strict=True) if has_images}
    print(f"Rows: {len(rows):,}, on {len(images):,} different images", *tally.lines(), sep="\n")
    cells = []
    for index in sorted(Random(0).sample(range(len(rows)), min(len(rows), _EXAMPLES))):
        row = augmented(rows[index], inputs.augment or (), str(index))
        pictures = [with_boxes(load_image(image), row.boxes, row.labels, _SIDE) for image in row.images[:1]]
        cells.append((pictures, f"{'' if row.answer is None else f'[{row.answer:.30}] '}{row.question}"))
    save_picture(contact_sheet(cells, _SIDE, _COLUMNS), output)
    print(f"{len(cells)} examples are drawn in {output}.")
    if faults:
        raise PoliaError(f"{len(faults):,} rows are bad, and training stops at the first unless --skip_bad_rows is set")
