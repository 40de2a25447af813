"""What layers remember of earlier tokens: pages on the device, and their allocator on the host."""
