"""The only package that knows the hardware. A `Route` is one way to run every operation."""
