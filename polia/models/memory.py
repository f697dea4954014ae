"""Turns running out of memory into the name of the setting to change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from accelerate.utils.memory import should_reduce_batch_size

from ..errors import PoliaError


@contextmanager
def out_of_memory_advice(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not should_reduce_batch_size(error) and "out of memory" not in str(error):
            raise
        raise PoliaError(f"out of memory; {advice()}. {str(error).splitlines()[0]:.300}") from error
