"""The text of the programs, for the CPU and for a TPU."""
