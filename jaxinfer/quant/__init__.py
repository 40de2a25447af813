"""Quantization formats, the arrays that hold them, and rounding to nearest."""
