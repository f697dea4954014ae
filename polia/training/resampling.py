"""Dynamic sampling, as in DAPO: groups with no advantage give way to groups of other prompts."""

from collections.abc import Callable

from .batches import Batch


def refill(batches: list[Batch], rounds: int, draw: Callable[[int], list[Batch]]) -> list[Batch]:
    """One step's scored batches, and as many more groups as were silent. `draw` samples and scores that many."""
    first = latest = batches
    for _ in range(rounds):
        if not (silent := sum((batch.has_signal or []).count(False) for batch in latest)):
            break
        latest = draw(silent)
        batches = batches + latest
    if not any(any(batch.has_signal or ()) for batch in batches):
        return first  # so that the step has tokens to check the sampler on
    for batch in batches:
        batch.drop_silent_groups()
    return batches
