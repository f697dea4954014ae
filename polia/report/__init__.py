"""A run's report: one HTML page, made from its log and its sampled groups. Nothing here imports torch."""
