"""The logarithm of the sum of exponentials."""
