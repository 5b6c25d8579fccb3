"""The c10d backend "tpu_dist": how it is registered, launched, and laid over the chips."""
