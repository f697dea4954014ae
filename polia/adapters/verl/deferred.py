"""Registers a plug-in only once verl itself has loaded the registry that it goes into.

Loading a registry early would cost every process seconds, and would fix verl's choice of hardware before another
package's plug-in could offer its own.
"""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

logger = logging.getLogger(__name__)

_waiting: dict[str, list[str]] = {}


def import_after(registry: str, plugin: str) -> None:
    """Both are names of modules."""
    if registry in sys.modules:
        _load(plugin)
    else:
        _waiting.setdefault(registry, []).append(plugin)
        if _Watcher not in sys.meta_path:
            sys.meta_path.insert(0, _Watcher)


class _Watcher:
    """An import finder that finds what Python would, and loads the waiting plug-ins afterwards."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_load(module: ModuleType) -> None:
            execute(module)
            for plugin in _waiting.pop(name, []):
                _load(plugin)

        loader.exec_module = execute_then_load
        return spec


def _load(plugin: str) -> None:
    try:
        import_module(plugin)
    except Exception:  # a job that does not use the plug-in must still run
        logger.warning("%s could not be loaded, so verl will not know it.", plugin, exc_info=True)
