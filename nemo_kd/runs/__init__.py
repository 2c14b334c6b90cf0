"""A run's `out_dir`: its checkpoints, metrics and export."""
