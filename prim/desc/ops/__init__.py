"""Each op's descriptor and pd, and the checks on its options."""
