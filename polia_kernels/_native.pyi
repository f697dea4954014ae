from collections.abc import Callable, Sequence

built_with_cuda: bool

class CudaContext:
    def __init__(self, device: int, stream: int, allocate: Callable[[int], int], /) -> None: ...

class DraftIndex:
    longest_suffix: int
    def learn(self, tokens: Sequence[int], start: int, /) -> int: ...
    def guess(self, context: Sequence[int], count: int, /) -> list[int]: ...

def cuda_is_usable() -> bool: ...
def group_normalize(
    cuda: CudaContext | None, buffers: Sequence[int], count: int, correction: int, eps: float, /
) -> None: ...
def object_advantages(
    cuda: CudaContext | None,
    buffers: Sequence[int],
    boxes: int,
    objects: int,
    rollouts: int,
    prompts: int,
    eps: float,
    match_iou: float,
    /,
) -> None: ...
