"""Makes questions, with their answers and boxes, from a detection set's labels."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from random import Random
from typing import Any, NamedTuple

from ..errors import PoliaError
from .label_files import Labelled, LabelSet, Photograph
from .rows import Box

logger = logging.getLogger(__name__)

DEFAULT_QUESTIONS = ("count", "which", "exists")
# By direction: the axis, and the sign that makes further that way smaller.
_DIRECTIONS = {"left": (0, 1), "right": (0, -1), "up": (1, 1), "down": (1, -1)}
_LEAD = 0.249  # of the smaller box's side. Not a round share, which whole pixels would often meet exactly
_CHOICES = 3


class _Question(NamedTuple):
    text: str
    answer: str | None
    evidence: Sequence[Labelled]


class _Scene(NamedTuple):
    present: dict[str, list[Labelled]]  # by class
    absent: list[str]  # a few classes, drawn at random
    rng: Random

    @property
    def countable(self) -> dict[str, list[Labelled]]:
        return {label: own for label, own in self.present.items() if not any(x.is_crowd for x in own)}


def _count(scene: _Scene) -> Iterator[_Question]:
    for label, objects in [*scene.countable.items(), *((label, []) for label in scene.absent[:1])]:
        yield _Question(f"How many instances of {label} are there?", str(len(objects)), objects)


def _locate(scene: _Scene) -> Iterator[_Question]:
    return (_Question(f"Locate every {label}.", None, objects) for label, objects in scene.countable.items())


def _exists(scene: _Scene) -> Iterator[_Question]:
    for label in [*scene.rng.sample(list(scene.present), bool(scene.present)), *scene.absent[-1:]]:
        objects = scene.present.get(label, [])
        yield _Question(f"Is there any {label}?", "yes" if objects else "no", objects)


def _which(scene: _Scene) -> Iterator[_Question]:
    """One question for each object that lies clearly furthest in some direction."""
    objects, asked = [x for own in scene.present.values() for x in own], set()
    for direction in scene.rng.sample(list(_DIRECTIONS), len(_DIRECTIONS)) if objects else ():
        axis, sign = _DIRECTIONS[direction]
        first, *rest = sorted(objects, key=lambda x: sign * (x.box[axis] + x.box[axis + 2]))
        others = [label for label in scene.present if label != first.label]
        choices = [first.label, *scene.rng.sample(others, len(others)), *scene.absent][:_CHOICES]
        scene.rng.shuffle(choices)
        is_clear = all(_leads(first.box, other.box, axis, sign) for other in rest)
        if is_clear and len(choices) > 1 and first not in asked and not first.is_crowd:
            asked.add(first)
            listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
            yield _Question(f"Which is furthest {direction}: {listed}?", first.label, [first])


def _leads(box: Box, other: Box, axis: int, sign: int) -> bool:
    """With both its edges, so that it does not matter which part of an object one goes by."""
    lead = _LEAD * min(own[axis + 2] - own[axis] for own in (box, other))
    return all(sign * (other[edge] - box[edge]) > lead for edge in (axis, axis + 2))


QUESTIONS: dict[str, Callable[[_Scene], Iterator[_Question]]] = {
    "count": _count,
    "locate": _locate,
    "which": _which,
    "exists": _exists,
}


def named_questions(names: Sequence[str] | None) -> list[str]:
    names = [names] if isinstance(names, str) else names or DEFAULT_QUESTIONS
    if unknown := [name for name in names if name not in QUESTIONS]:
        raise PoliaError(f"questions may be {', '.join(QUESTIONS)}, not {unknown[0]!r:.40}")
    return [name for name in QUESTIONS if name in names]


class DetectionRecords:
    """The questions depend on the labels and the images' names alone, so every format of a set gives the same."""

    def __init__(self, labels: LabelSet, kinds: Sequence[str]) -> None:
        self._in_fractions = bool(labels.convention.full_side)
        photographs = sorted(labels.photographs, key=lambda photograph: photograph.image.name)
        classes = sorted({x.label for photograph in photographs if not photograph.fault for x in photograph.objects})
        spellings = Counter(map(str.casefold, classes))
        if alike := [label for label in classes if spellings[label.casefold()] > 1]:
            logger.warning("Some classes differ only in case, and count as different: %s.", ", ".join(alike[:10]))
        self._rows: list[tuple[Photograph, str, _Question, Box | None]] = []
        for photograph in photographs:
            if photograph.fault:
                self._rows.append((photograph, "", _Question("", None, ()), None))
                continue
            present, region = defaultdict(list), self._region(photograph)
            for found in sorted(dict.fromkeys(photograph.objects), key=lambda found: found.label):  # each once
                present[found.label].append(found)
            for kind in kinds:
                rng = Random(f"{kind} {photograph.image.stem}")
                drawn = rng.sample(classes, min(len(classes), len(present) + _CHOICES))
                scene = _Scene(dict(present), list(islice((x for x in drawn if x not in present), _CHOICES)), rng)
                self._rows += [(photograph, kind, question, region) for question in QUESTIONS[kind](scene)]

    def _region(self, photograph: Photograph) -> Box | None:
        if not photograph.objects or not (size := (1, 1) if self._in_fractions else photograph.size):
            return None
        left, top, right, bottom = zip(*(found.box for found in photograph.objects), strict=True)
        return min(left) / size[0], min(top) / size[1], max(right) / size[0], max(bottom) / size[1]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        photograph, kind, (text, answer, evidence), _ = self._rows[index]
        if photograph.fault:
            raise PoliaError(photograph.fault)
        record = {"image": photograph.image, "question": text, "answer": answer, "category": kind}
        record |= {"boxes": [found.box for found in evidence], "box_labels": [found.label for found in evidence]}
        return record | dict(zip(("width", "height"), photograph.size or (), strict=False))

    def scene(self, index: int) -> Box | None:
        return self._rows[index][3]

    def place(self, index: int) -> str:
        return self._rows[index][0].place
