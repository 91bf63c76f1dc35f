"""Plans, stages and maths that several ops use."""
