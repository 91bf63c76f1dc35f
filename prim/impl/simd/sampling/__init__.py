"""Top-k, row_max-p and min-p without a sort, and the draw."""
