"""Scores finished groups on another thread while the others are sampled, for rewards that wait on a server."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice


class EarlyScores[Item, Score]:
    """Calls `score` from one thread, each time with all the groups that have come since its last call."""

    def __init__(self, score: Callable[[list[Item]], Sequence[Score]]) -> None:
        self._score, self._thread = score, ThreadPoolExecutor(1)
        self._waiting: deque[tuple[Sequence[Item], Future[list[Score]]]] = deque()
        self._results: dict[Hashable, tuple[Sequence[Item], Future[list[Score]]]] = {}

    def start(self, key: Hashable, group: Sequence[Item]) -> None:
        self._add(key, group)
        self._thread.submit(self._work)

    def take(self, groups: Sequence[tuple[Hashable, Sequence[Item]]]) -> list[Score]:
        """Waits for these groups' scores, whether they were started or not."""
        for key, group in groups:
            if key not in self._results or self._results[key][0] != group:
                self._add(key, group)
        self._thread.submit(self._work)
        return [score for key, _ in groups for score in self._results.pop(key)[1].result()]

    def _add(self, key: Hashable, group: Sequence[Item]) -> None:
        self._results[key] = group, Future()
        self._waiting.append(self._results[key])

    def _work(self) -> None:
        groups = [self._waiting.popleft() for _ in range(len(self._waiting))]
        try:
            scores = iter(self._score([item for group, _ in groups for item in group]) if groups else ())
            for group, result in groups:
                result.set_result(list(islice(scores, len(group))))
        except BaseException as error:  # it is raised where the scores are taken
            for _, result in groups:
                result.set_exception(error)
