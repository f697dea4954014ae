"""V-Zero's plug-ins for verl. It imports this module through the `verl.plugins` entry point, in every process."""

from polia.adapters.verl.deferred import import_after

import_after("verl.trainer.distillation.losses", "vzero.verl_loss")
import_after("verl.trainer.ppo.v1", "vzero.verl_trainer")
