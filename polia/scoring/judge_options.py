"""The flags that name a judge."""

from dataclasses import dataclass

from ..errors import PoliaError
from ..settings import option
from .judge import Judge


@dataclass
class JudgeOptions:
    judge_url: str | None = option(None, "An OpenAI-compatible address. A key is read from POLIA_JUDGE_KEY.")
    judge_model: str | None = option(None, "The judge's name at that address.")

    @property
    def names_judge(self) -> bool:
        return bool(self.judge_url or self.judge_model)

    def judge(self) -> Judge:
        if not (self.judge_url and self.judge_model):
            raise PoliaError("a judge needs judge_url and judge_model")
        judge = Judge(self.judge_url, self.judge_model)
        judge.check()
        return judge
