"""With `max_staleness`, a step trains on the first groups to finish, and carries the others across its update."""

from collections.abc import Callable
from typing import Any

from accelerate.utils import gather_object

from ..errors import PoliaError
from ..models.prompts import Prompt
from ..rollout.interface import OnFinished, Partial, PartialGroup, Sampling, begin_groups
from ..rollout.sampler import Sampler
from .loader import Plan


class InFlight:
    """Sampling runs one step's rows ahead, up to the end of each epoch, where nothing is left."""

    def __init__(self, sampler: Sampler, args: Any) -> None:
        self._sampler, self._args = sampler, args
        self._groups: list[PartialGroup] = []  # the oldest first
        self._begun: list[int] | None = None  # the place of the plan whose rows are in flight already
        # Of all ranks, as JSON for a checkpoint. Each has it, since one that fails may have to save alone.
        self.state: dict[str, Any] | None = None

    @property
    def is_used(self) -> bool:
        """Also on a resume without `max_staleness`, until what the checkpoint carried has been trained on."""
        return bool(self._args.leaves_partial or self.state)

    def next_groups(self, plan: Plan, step: int, sampling: Sampling, on_finished: OnFinished) -> list[PartialGroup]:
        own = [] if plan.place == self._begun else _flat(plan)
        ahead = _flat(plan.following) if plan.following and self._args.max_staleness else []
        self._begun = plan.following.place if plan.following and self._args.max_staleness else None
        groups = self._groups + begin_groups([*own, *ahead], sampling, step)
        due = [group for group in groups if step - group.first_step >= self._args.max_staleness]
        wanted = max(len(groups) - len(ahead), len(due))

        def is_enough() -> bool:
            return all(group.is_done for group in due) and sum(group.is_done for group in groups) >= wanted

        if not is_enough():
            with self._sampler.autocast():
                unfinished = [group for group in groups if not group.is_done]
                self._sampler.backend.extend(unfinished, sampling, lambda group: on_finished(group) or is_enough())
        taken = [group for group in groups if group.is_done][:wanted]
        self._groups = [group for group in groups if group not in taken]
        for member in (member for group in self._groups for member in group.members):
            member.carried = len(member.token_ids)
        return taken

    def share(self) -> None:
        """Follows `next_groups`. Every rank must call this."""
        own = [
            {"row": x.prompt.index, "first_step": x.first_step, "rollouts": [_copied(one) for one in x.members]}
            for x in self._groups
        ]
        ranks = gather_object([own])
        self.state = {"begun": self._begun, "limits": self._limits, "ranks": ranks} if self._begun else None

    @property
    def _limits(self) -> list[int]:
        return [self._args.group_size, self._args.max_completion_length]

    def restore(self, state: dict[str, Any], step: int, load: Callable[[int, int], Prompt | None]) -> None:
        """A group that is too old for the present settings, or of another size, begins again."""
        args, self.state, self._begun = self._args, state, state["begun"]
        if args.steps_per_batch > 1:
            raise PoliaError("the checkpoint carries partly sampled groups, so it cannot go on with updates_per_batch")
        every = sorted((group for rank in state["ranks"] for group in rank), key=lambda group: group["first_step"])
        is_same = len(state["ranks"]) == args.world_size
        for saved in state["ranks"][args.process_index] if is_same else every[args.process_index :: args.world_size]:
            if (prompt := load(saved["row"], state["begun"][0])) is None:
                continue
            group = PartialGroup(prompt, [Partial(**_copied(x)) for x in saved["rollouts"]], saved["first_step"])
            if state["limits"] != self._limits or step - group.first_step > args.max_staleness:
                sampling = self._sampler.sampling(args.group_size, args.temperature, group.members[0].key)
                (group,) = begin_groups([prompt], sampling, step)
            self._groups.append(group)
        self._groups.sort(key=lambda group: group.first_step)


def _flat(plan: Plan) -> list[Prompt]:
    return [prompt for step in plan.prompts.result() for batch in step for prompt in batch]


def _copied(rollout: Partial | dict[str, Any]) -> dict[str, Any]:
    fields = rollout if isinstance(rollout, dict) else vars(rollout)
    return {name: list(value) if isinstance(value, list) else value for name, value in fields.items()}
