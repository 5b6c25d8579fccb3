"""Ordinary PyTorch programs that run on "tpu". See docs/models.md."""
