"""The row engine as plugins see it, through `prim.kernel`."""
