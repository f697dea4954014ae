"""Computes a job's peak memory from its settings and its models' configs, and finds settings that fit."""
