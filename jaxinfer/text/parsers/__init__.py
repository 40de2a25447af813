"""Parsers that split a model's reply into reasoning, answer and tool calls."""
