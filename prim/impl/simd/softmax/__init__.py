"""Softmax and log_softmax, forward and backward."""
