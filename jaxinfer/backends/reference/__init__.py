"""Every operation in plain JAX. The `xla` route runs these, and the kernels are tested against them."""
