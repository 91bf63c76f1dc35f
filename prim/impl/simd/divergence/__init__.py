"""The divergences of two softmaxes, and their gradients."""
