"""Scores a model on rows or on a named benchmark, and compares two such runs."""
