"""The machinery that turns a kernel's Python body into machine code, and plans its launch."""
