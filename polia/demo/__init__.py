"""A whole training run on generated scenes, with no GPU and no download."""
