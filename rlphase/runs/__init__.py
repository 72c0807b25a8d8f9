"""What surrounds training: evaluation, progress, logs, plots, checkpoints and export."""
