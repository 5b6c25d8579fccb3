"""`torch-tpu preflight` and its bundles."""
