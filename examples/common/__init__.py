"""What the examples share: flags, the training loop, checkpoints and data."""
