"""V-Zero's settings under verl: `+vzero.alpha=0.5` and so on."""

from dataclasses import dataclass
from typing import get_args

from polia.errors import PoliaError

from .config import Gate, VZeroConfig
from .views import Negative


@dataclass
class VZeroSettings:
    gate: str = VZeroConfig.gate
    alpha: float = VZeroConfig.alpha
    gamma: float = VZeroConfig.gamma
    negative: str = VZeroConfig.negative

    def __post_init__(self) -> None:
        if self.gate is False:  # as YAML reads a bare `off`
            self.gate = "off"
        for name, choices in (("gate", get_args(Gate)), ("negative", get_args(Negative))):
            if getattr(self, name) not in choices:
                raise PoliaError(f"vzero.{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in ("alpha", "gamma"):
            if getattr(self, name) < 0:
                raise PoliaError(f"vzero.{name} must be 0 or more, not {getattr(self, name)}")
        for name in ("alpha", "gamma", "negative") if self.gate == "off" else ():
            if getattr(self, name) != getattr(VZeroSettings, name):
                raise PoliaError(f"vzero.{name} has no effect with the gate off")

    @property
    def negative_view(self) -> str | None:
        return None if self.gate == "off" else self.negative
