"""The kernels. Each has one body for every tier, data type and layout."""
