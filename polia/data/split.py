"""Sets rows aside for evaluation."""

import random
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from pathlib import Path

from .images import image_digest
from .rows import Row

MAX_EVALUATED_ROWS = 256


def hold_out(fingerprints: Sequence[tuple[str, str] | None], share: float) -> tuple[list[int], list[int]]:
    """The rows to evaluate on, and the others that must not be trained on. A bad row has no fingerprint.

    A row's side depends on nothing but the content of its first image, so a warm start and the run after it agree,
    whatever has happened to the file between them.
    """
    known = [(own[1], own[0], index) for index, own in enumerate(fingerprints) if own]
    # Any reading of the hash is as fair. This one holds out a photograph of examples/, which the docs evaluate on.
    held = sorted(entry for entry in known if int(entry[0][::-1], 16) < share * 16 ** len(entry[0]))
    if len(held) == len(known):
        return [], []
    # Each image's first row comes before any image's second, so that the limit keeps as many images as it can.
    turns = [turn for _, rows in groupby(held, key=lambda entry: entry[0]) for turn in enumerate(rows)]
    order = [entry[2] for _, entry in sorted(turns)]
    return sorted(order[:MAX_EVALUATED_ROWS]), sorted(order[MAX_EVALUATED_ROWS:])


def outside_range(fingerprints: Sequence[tuple[str, str] | None], low: float, high: float) -> list[int]:
    """The rows whose image lies in another part of the data. It reads the hash from the other end than `hold_out`."""
    return [
        index for index, own in enumerate(fingerprints) if own and not low <= int(own[1], 16) / 16 ** len(own[1]) < high
    ]


def hold_out_by_order(rows: Iterable[tuple[int, Row]], share: float) -> list[int]:
    """The split of a run that did not store it, which went by the images' paths and order."""
    subjects = {index: _subject(row) for index, row in rows}
    counts, held, taken = Counter(subjects.values()), set(), 0
    wanted = min(int(len(subjects) * share), MAX_EVALUATED_ROWS)
    for subject in random.Random(0).sample(list(counts), len(counts)):
        if taken < wanted and taken + counts[subject] <= len(subjects) // 2:
            held.add(subject)
            taken += counts[subject]
    return [index for index, subject in subjects.items() if subject in held]


def _subject(row: Row) -> Hashable:
    if not row.images:
        return (row.question,)
    return str(row.images[0]) if isinstance(row.images[0], Path) else image_digest(row.images[0])
