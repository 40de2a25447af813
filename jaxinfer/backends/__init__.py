"""The back ends, or routes, which all implement `Route`: plain JAX, C++ for CPUs, and Pallas for GPUs."""
