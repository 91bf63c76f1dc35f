"""What runs a descriptor: the engine, memory, dispatch, primitives and contexts."""
