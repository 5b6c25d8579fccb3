"""Shows that a change leaves the programs as they were."""
