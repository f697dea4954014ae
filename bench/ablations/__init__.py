"""The papers' ablations, on the demo tasks."""
