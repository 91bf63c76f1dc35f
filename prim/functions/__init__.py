"""One-call functions: thin, cached fronts for the descriptors."""
