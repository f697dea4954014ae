"""POLIA: its rewards, advantages, trainer and warm start."""
