"""V-Zero: on-policy distillation with no answer labels, gated by visual evidence."""

from typing import TYPE_CHECKING

from polia.lazy import lazy_exports

if TYPE_CHECKING:
    from .config import VZeroConfig
    from .method import VZeroTrainer

__all__ = ["VZeroConfig", "VZeroTrainer"]

__getattr__ = lazy_exports(__name__, {"VZeroConfig": ".config", "VZeroTrainer": ".method"})
