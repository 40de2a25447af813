"""Speed benchmarks, and the trials that check and time GPU kernels."""
