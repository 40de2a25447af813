"""Quantized weights, and the operations that take a weight of either kind."""
