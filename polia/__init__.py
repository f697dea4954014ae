"""Post-train a vision-language model to reason from what it sees."""

from typing import TYPE_CHECKING

from .lazy import lazy_exports

_HOMES = {
    "Asker": ".evaluation.ask",
    "EvalConfig": ".evaluation.config",
    "Judge": ".scoring.judge",
    "PoliaConfig": ".method.config",
    "PoliaError": ".errors",
    "PoliaTrainer": ".method.polia",
    "Row": ".data.rows",
    "WarmupConfig": ".method.warmup",
    "WarmupTrainer": ".method.warmup",
    "answer_reward": ".method.rewards",
    "boxes_reward": ".method.rewards",
    "evaluate": ".evaluation.run",
    "format_reward": ".method.rewards",
    "load_rows": ".data.sources",
}

if TYPE_CHECKING:
    from .data.rows import Row as Row
    from .data.sources import load_rows as load_rows
    from .errors import PoliaError as PoliaError
    from .evaluation.ask import Asker as Asker
    from .evaluation.config import EvalConfig as EvalConfig
    from .evaluation.run import evaluate as evaluate
    from .method.config import PoliaConfig as PoliaConfig
    from .method.polia import PoliaTrainer as PoliaTrainer
    from .method.rewards import answer_reward as answer_reward
    from .method.rewards import boxes_reward as boxes_reward
    from .method.rewards import format_reward as format_reward
    from .method.warmup import WarmupConfig as WarmupConfig
    from .method.warmup import WarmupTrainer as WarmupTrainer
    from .scoring.judge import Judge as Judge
else:
    __all__ = list(_HOMES)
    __getattr__ = lazy_exports(__name__, _HOMES)
