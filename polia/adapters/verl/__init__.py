"""Plug-ins for verl. It imports this package through the `verl.plugins` entry point, in every process."""

from .deferred import import_after

import_after("verl.trainer.ppo.v1", f"{__name__}.trainer")
import_after("verl.workers.engine", f"{__name__}.engine")
