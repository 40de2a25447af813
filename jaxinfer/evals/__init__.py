"""Measurements: of speed, and of what quantization costs."""
