"""Tests with several ranks, as processes or as threads."""
