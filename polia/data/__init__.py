"""Rows, the files that they come from, and their images."""
