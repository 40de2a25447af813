"""Requests on the host: their text, their turn, and the `LLM` class."""
