"""Tests that hold, delay, fail and count the simulated TPU's work."""
