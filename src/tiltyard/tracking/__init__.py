"""Copies a run's metrics to wandb."""
