"""What each op computes, against PyTorch on the CPU."""
