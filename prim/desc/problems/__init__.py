"""Each op's problems for the test kit and the `prim` command."""
