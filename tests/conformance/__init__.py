"""PyTorch's own databases of ops, modules and optimizers, run on "tpu" against the CPU."""
