"""Mixers: the half of a decoder layer that mixes a token with earlier tokens. Each kind has a file."""
