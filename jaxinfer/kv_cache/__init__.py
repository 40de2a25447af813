"""The KV cache: its pools on the device, and its page allocator and disk snapshots on the host."""
