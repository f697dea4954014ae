"""The fused losses inside other trainers."""
