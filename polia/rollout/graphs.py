"""Records a decoding step as a CUDA graph: launched one by one, its small kernels leave a GPU mostly idle."""

import logging
from collections.abc import Callable
from functools import cache

import torch

logger = logging.getLogger(__name__)


class _Recorder:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        # Kept so that the next graph can reuse its temporaries. Otherwise each would strand a pool of memory.
        self._last: torch.cuda.CUDAGraph | None = None
        self._failed = False

    def run_and_record(self, step: Callable[[], None]) -> Callable[[], None]:
        caller = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                step()  # this also compiles kernels and makes workspaces, which a recording must not
                return step if self._failed else self._replay_of(step)
        finally:
            caller.wait_stream(self._stream)

    def _replay_of(self, step: Callable[[], None]) -> Callable[[], None]:
        try:
            try:
                self._last = self._record(step)
            except torch.OutOfMemoryError:
                # While it records, the allocator cannot hand back what it has cached.
                torch.cuda.empty_cache()
                self._last = self._record(step)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # A recording runs nothing, so the step can still be run as it is.
            self._failed = True
            logger.warning("Sampling will be slower: a step could not be recorded as a CUDA graph (%s).", error)
            return step
        return self._last.replay

    def _record(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`: it always empties the allocator's cache, which the next update would have to refill.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._last.pool() if self._last else None, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
        return graph


_recorder_for = cache(_Recorder)


def run_and_record(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Runs `step` once, and returns a faster way to run it again.

    `step` must not wait for the GPU, and may leave results only in tensors that existed before it ran.
    """
    return _recorder_for(device).run_and_record(step)
