"""`cond`, `while_loop` and `scan` on the device, for eager code and for compiled graphs."""
