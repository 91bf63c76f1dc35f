"""`accelerate`: prim behind PyTorch's own functions."""
