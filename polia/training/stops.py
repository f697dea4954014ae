"""Turns a signal, or one rank's error, into the same exception on every rank, at a point where the run can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accelerate.utils import gather_object

from ..errors import DivergedError, PoliaError, WriteError

# Where ranks fail in different ways, all go by the first of these.
_PRECEDENCE = (DivergedError, KeyboardInterrupt, SystemExit, WriteError, PoliaError)
_PATIENCE_SECONDS = 2

_replaced_handlers: dict[int, Any] = {}


def _restore_handlers() -> None:
    while _replaced_handlers:
        number, handler = _replaced_handlers.popitem()
        signal.signal(number, handler or signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_handlers)  # a reward's worker must die when it is told to


class Stops:
    """A signal waits until the loop is in `together` or `interruptible`."""

    def __init__(self, rank: int, world_size: int, sharded: bool) -> None:
        self._rank, self._alone, self._sharded = rank, world_size == 1, sharded
        self._pending: BaseException | None = None
        self._open = False
        self._shared: BaseException | None = None

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        _replaced_handlers.update({number: signal.signal(number, self._on_signal) for number in numbers})
        try:
            yield
            if self._pending:
                raise self._pending
        finally:
            self._pending = self._shared = None
            _restore_handlers()

    def _on_signal(self, number: int, _: object) -> None:
        if self._pending is None:
            self._pending = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
            self._since = time.monotonic()
            if self._open:
                raise self._pending
            os.write(2, b"Stopping at the next safe point. If that hangs, stop again.\n" * (self._rank == 0))
        # Not at once, since torchrun repeats a Ctrl-C, and not once it has been raised, since the run is being saved.
        elif time.monotonic() - self._since > _PATIENCE_SECONDS and self._pending.__traceback__ is None:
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

    def callbacks(self) -> AbstractContextManager[None]:
        """Sharded ranks can save only together, so they must all learn of a callback's or a logger's error."""
        return self.together(interruptible=False) if self._sharded else nullcontext()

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
