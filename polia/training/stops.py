"""Turns a signal, or one rank's error, into the same exception on every rank, at a point where the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from accelerate.utils import gather_object

from ..errors import DivergedError, PoliaError, WriteError

# Where ranks fail in different ways, all go by the first of these.
_PRECEDENCE = (DivergedError, KeyboardInterrupt, SystemExit, WriteError, PoliaError)


class Stops:
    """A signal waits until the loop is in `together` or `interruptible`."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._alone = rank, world_size == 1
        self._pending: BaseException | None = None
        self._open = False
        self._shared: BaseException | None = None

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
            if self._pending:
                raise self._pending
        finally:
            self._pending = self._shared = None
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _on_signal(self, number: int, _: object) -> None:
        if self._pending is None:  # torchrun passes on a Ctrl-C that its ranks have already had
            self._pending = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
            if self._open:
                raise self._pending

    @contextmanager
    def _opened(self, is_open: bool) -> Iterator[None]:
        self._open = is_open
        try:
            if is_open and self._pending:
                raise self._pending
            yield
        finally:
            self._open = False

    def interruptible(self, wanted: bool = True) -> AbstractContextManager[None]:
        """For work that may be dropped, but that has collectives, which no rank may leave by itself."""
        return self._opened(wanted and self._alone)

    @contextmanager
    def together(self, *, interruptible: bool = True) -> Iterator[None]:
        """For work with no collectives. If it fails on one rank, it fails on all."""
        own = sent = None
        try:
            with self._opened(interruptible):
                yield
        except BaseException as error:
            own = error
            sent = error if isinstance(error, _PRECEDENCE) else PoliaError(f"process {self._rank} failed: {error!r}")
        errors = gather_object([sent])
        first = next((error for kind in _PRECEDENCE for error in errors if isinstance(error, kind)), None)
        if first is not None:
            self._shared = own if own and type(sent) is type(first) else first
            raise self._shared

    def is_shared(self, error: BaseException) -> bool:
        """Whether it came from `together`, so that the other ranks have it too."""
        return self._shared is not None and self._shared in (error, error.__cause__)
