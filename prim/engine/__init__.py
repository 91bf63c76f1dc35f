"""When and where: the engine, memory, the registry and dispatch, primitives and contexts."""
