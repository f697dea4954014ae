"""Post-train a vision-language model to reason from what it sees."""

from typing import TYPE_CHECKING

from .lazy import lazy_exports

if TYPE_CHECKING:
    from .data.rows import Row
    from .data.sources import load_rows
    from .errors import PoliaError
    from .evaluation.config import EvalConfig
    from .evaluation.run import evaluate
    from .method.config import PoliaConfig
    from .method.polia import PoliaTrainer
    from .method.rewards import answer_reward, format_reward
    from .method.warmup import WarmupConfig, WarmupTrainer
    from .scoring.judge import Judge

__all__ = [
    "EvalConfig",
    "Judge",
    "PoliaConfig",
    "PoliaError",
    "PoliaTrainer",
    "Row",
    "WarmupConfig",
    "WarmupTrainer",
    "answer_reward",
    "evaluate",
    "format_reward",
    "load_rows",
]

_HOMES = {
    "EvalConfig": ".evaluation.config",
    "Judge": ".scoring.judge",
    "PoliaConfig": ".method.config",
    "PoliaError": ".errors",
    "PoliaTrainer": ".method.polia",
    "Row": ".data.rows",
    "WarmupConfig": ".method.warmup",
    "WarmupTrainer": ".method.warmup",
    "answer_reward": ".method.rewards",
    "evaluate": ".evaluation.run",
    "format_reward": ".method.rewards",
    "load_rows": ".data.sources",
}

__getattr__ = lazy_exports(__name__, _HOMES)
