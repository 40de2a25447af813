"""Quantizing a whole model, with calibration, into a checkpoint."""
