"""Records a decoding step as a CUDA graph: launched one by one, its small kernels leave a GPU mostly idle."""

import logging
from collections.abc import Callable
from functools import cache

import torch

logger = logging.getLogger(__name__)

Step = Callable[[], None]


class _Recorder:
    """Ending a graph frees its stream's cuBLAS workspace. So a graph ends only before the next one's first run."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        # The first stays, so that later ones reuse its temporaries. Otherwise each would strand a pool of memory.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._failed = False

    def run_and_record(self, step: Step) -> Step | None:
        while len(self._graphs) > 1:
            self._graphs.pop().reset()
        caller = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                step()  # this also compiles kernels and makes workspaces, which a recording must not
                return step if self._failed else self._replay_of(step)
        finally:
            caller.wait_stream(self._stream)

    def _replay_of(self, step: Step) -> Step | None:
        graph = torch.cuda.CUDAGraph()
        try:
            self._record(step, graph)
        except RuntimeError as error:
            graph.reset()
            if isinstance(error, torch.OutOfMemoryError):
                torch.cuda.empty_cache()  # while it records, the allocator cannot hand back what it has cached
                return None
            # A recording runs nothing, so the step can still be run as it is.
            self._failed = True
            logger.warning("Sampling will be slower: a step could not be recorded as a CUDA graph (%s).", error)
            return step
        self._graphs.append(graph)
        return graph.replay

    def _record(self, step: Step, graph: torch.cuda.CUDAGraph) -> None:
        # Not `torch.cuda.graph`: it always empties the allocator's cache, which the next update would have to refill.
        graph.capture_begin(pool=self._graphs[0].pool() if self._graphs else None, capture_error_mode="thread_local")
        mode = torch.cuda.get_sync_debug_mode()
        try:
            # A wait for the GPU then raises before it can spoil the recording, from which torch may not recover.
            torch.cuda.set_sync_debug_mode("error")
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            graph.capture_end()


_recorder_for = cache(_Recorder)


def run_and_record(step: Step, device: torch.device) -> Step | None:
    """Runs `step` once, and returns a faster way to run it until the next call; None if that should be tried again.

    `step` must not wait for the GPU, and may leave results only in tensors that existed before it ran.
    """
    return _recorder_for(device).run_and_record(step)
