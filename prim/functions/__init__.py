"""The one-call functions. Each makes a descriptor from its arrays, and caches the plan for it."""
