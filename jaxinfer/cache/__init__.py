"""What layers remember of earlier tokens: pages on the device, who holds them, and their snapshots on disk."""
