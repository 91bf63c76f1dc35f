"""flex_attention: score and mask functions that are written in PyTorch."""
