"""Defaults that the library and the command line share."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_MAX_BATCH = 8
DEFAULT_MAX_TOKENS = 1024
