"""Attention: its descriptors, the checks of its options, and the generator of its dropout."""
