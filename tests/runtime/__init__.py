"""Recording, compiling, launching and failing, and the features of PyTorch around them."""
