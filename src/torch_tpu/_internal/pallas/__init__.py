"""Helion's launcher calls its Pallas kernels through this package."""

# Helion imports it for a shortcut, which `JaxCallable` never offers.
tpu_torch_pallas = None
