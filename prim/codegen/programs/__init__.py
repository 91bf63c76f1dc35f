"""The programs of row functions: what each operation means, and running and deriving them."""
