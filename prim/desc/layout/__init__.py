"""Where a tensor's elements lie: memory descriptors, strides, blocks and format tags."""
