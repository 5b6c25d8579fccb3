"""What only libtpu can check. It needs no TPU."""
