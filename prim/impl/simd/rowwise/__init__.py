"""Row functions: one kernel that emits any traced program."""
