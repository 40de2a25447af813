"""The `pallas` route, the kernels that it chooses among, and how it chooses."""
