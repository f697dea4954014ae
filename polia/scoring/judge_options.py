"""The flags that name a judge."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import PoliaError
from ..settings import option

if TYPE_CHECKING:
    from .judge import Judge


@dataclass
class JudgeOptions:
    """A judge"""

    judge_url: str | None = option(None, "An OpenAI-compatible address. A key is read from POLIA_JUDGE_KEY.")
    judge_model: str | None = option(None, "The judge's name at that address.")

    @property
    def names_judge(self) -> bool:
        return bool(self.judge_url or self.judge_model)

    def judge(self) -> "Judge":
        from .judge import Judge  # late, so that `--help` is quick

        if not (self.judge_url and self.judge_model):
            raise PoliaError("a judge needs judge_url and judge_model")
        judge = Judge(self.judge_url, self.judge_model)
        judge.check()
        return judge
