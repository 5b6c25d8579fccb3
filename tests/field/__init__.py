"""Faults that users of other backends reported in public. Each docstring names its report."""
