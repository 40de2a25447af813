"""Reads GGUF files, and restates their metadata as the files that transformers would have beside the weights."""
