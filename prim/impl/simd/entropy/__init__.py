"""The entropy of a softmax, and its gradient."""
