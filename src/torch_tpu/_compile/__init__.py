"""`torch.compile` and export. Importing this package imports nothing of the compiler."""
