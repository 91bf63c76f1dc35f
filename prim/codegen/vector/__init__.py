"""The vector layer. Running a kernel's Python body on these objects emits its machine code."""
