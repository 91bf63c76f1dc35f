"""The SIMD implementations: a folder for each op, with its planner beside its kernel."""
