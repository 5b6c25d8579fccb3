"""`torch-tpu preflight`: checks a script against a TPU that is not there."""
