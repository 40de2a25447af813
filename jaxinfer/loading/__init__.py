"""Reads and writes model weights. It never unpickles a model's files, and never runs a model's code."""
