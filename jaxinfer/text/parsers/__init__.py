"""Parses a streamed reply into reasoning, content and tool calls. Each format of calls has a file, with its grammar."""
