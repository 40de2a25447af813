"""The engine as pure functions, for use inside the caller's own `jit`, `grad` and `vmap`."""
