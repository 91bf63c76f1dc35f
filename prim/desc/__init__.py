"""What to compute: data types, memory descriptors, attributes, op descriptors and their pds."""
