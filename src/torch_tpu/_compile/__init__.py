"""`torch.compile` and export. Importing this package imports nothing of the compiler."""

import collections

# How often each op has split a captured graph, because it needed a value on the host or the CPU.
capture_refusals: collections.Counter[str] = collections.Counter()
